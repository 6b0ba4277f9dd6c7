"""Any spec as an NNX module."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Self

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_rnn._api.layers import ParamsLike
from jax_rnn._base.types import Implementation
from jax_rnn._flax import exchange
from jax_rnn._flax.boxes import AxisNames
from jax_rnn._flax.calls import Zoneout
from jax_rnn._flax.drawing import BIAS_INIT, KERNEL_INIT, RECURRENT_KERNEL_INIT
from jax_rnn._flax.exchange import Option
from jax_rnn._params import Initializer
from jax_rnn._spec import Spec, check_spec
from jax_rnn.nnx._boxes import Metadata
from jax_rnn.nnx._layers import Layers


class Stack(Layers):
    """The stack that any spec describes. It stores `cell_<n>/<path in the cell's parameters>`.

    It takes the options of `LSTM` that are not the spec's, and these. The initializers and their
    metadata apply to LSTM, GRU and Elman specs.

    Args:
        spec: The stack, such as a `GRUSpec` or a `CustomSpec`.
        partitioning: Axis names for the stored arrays, by their path in a cell, such as
            `{"w_hh": ("model", None)}`.
        keep_order: By default true if the spec has `reverse`, so that a call equals `jax_rnn.rnn`.

    Examples:
        >>> import jax.numpy as jnp, jax_rnn, jax_rnn.nnx
        >>> from flax import nnx
        >>> layer = jax_rnn.nnx.Stack(jax_rnn.GRUSpec(3, 8, 2), rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 5, 3))).shape, list(nnx.state(layer))
        ((2, 5, 8), ['cell_0', 'cell_1'])
    """

    _numbered = False

    def __init__(
        self,
        spec: Spec,
        *,
        partitioning: Mapping[str, AxisNames] | None = None,
        layer_norm: bool = False,
        zoneout: Zoneout = 0.0,
        input_dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        learn_initial_carry: bool = False,
        time_major: bool = False,
        return_carry: bool = False,
        keep_order: bool | None = None,
        deterministic: bool = False,
        rng_collection: str = "dropout",
        checkpoint_every: int | None = None,
        flat: bool = False,
        kernel_init: Initializer = KERNEL_INIT,
        recurrent_kernel_init: Initializer = RECURRENT_KERNEL_INIT,
        bias_init: Initializer = BIAS_INIT,
        kernel_metadata: Metadata | None = None,
        recurrent_kernel_metadata: Metadata | None = None,
        bias_metadata: Metadata | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        product_dtype: DTypeLike | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_spec(spec)
        self._build(spec, locals())

    @classmethod
    def from_params(
        cls, spec: Spec, params: ParamsLike, *, rngs: nnx.Rngs, **options: Option
    ) -> Self:
        """Builds a module that computes what `jax_rnn.rnn(spec, params, ...)` does.

        Args:
            spec: Any spec.
            params: Its parameters, as a tree or a flat vector.
            rngs: Gives the dropout stream.
            **options: Further options, such as `flat`, and the keywords from `to_research`.
        """
        imported = exchange.import_params(spec, params, options)
        module = cls(spec, rngs=rngs, **imported.options)
        module._load(imported)
        return module
