"""Any spec as a Linen module."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, Self

from flax import linen as nn

from jax_rnn._api.layers import ParamsLike
from jax_rnn._flax import exchange
from jax_rnn._flax.boxes import AxisNames
from jax_rnn._flax.exchange import Option
from jax_rnn._flax.stored import Stored
from jax_rnn._spec import Spec, check_spec
from jax_rnn.linen._layers import Layers


class Stack(Layers):
    """The stack that any spec describes. It stores `cell_<n>/<path in the cell's parameters>`.

    It has the attributes of `LSTM` that are not the spec's, and these. The initializers apply to
    LSTM, GRU and Elman specs.

    Attributes:
        spec: The stack, such as a `GRUSpec` or a `CustomSpec`. Inputs must have its `input_size`.
        partitioning: Axis names for the stored arrays, by their path in a cell, such as
            `{"w_hh": ("model", None)}`.
        keep_order: By default true if the spec has `reverse`, so that a call equals `jax_rnn.rnn`.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_rnn, jax_rnn.linen
        >>> layer, x = jax_rnn.linen.Stack(jax_rnn.GRUSpec(3, 8, 2)), jnp.ones((2, 5, 3))
        >>> variables = layer.init(jax.random.key(0), x)
        >>> layer.apply(variables, x).shape, list(variables["params"])
        ((2, 5, 8), ['cell_0', 'cell_1'])
    """

    _numbered: ClassVar[bool] = False

    spec: Spec
    _: dataclasses.KW_ONLY
    partitioning: Mapping[str, AxisNames] | None = None
    keep_order: bool | None = None

    @classmethod
    def from_params(
        cls, spec: Spec, params: ParamsLike, **options: Option
    ) -> tuple[Self, dict[str, Stored]]:
        """Builds a module that computes what `jax_rnn.rnn(spec, params, ...)` does.

        Args:
            spec: Any spec.
            params: Its parameters, as a tree or a flat vector.
            **options: Further attributes, such as `flat`, and the keywords from `to_research`.

        Returns:
            The module, and the variables to pass to its `apply`.
        """
        imported = exchange.import_params(spec, params, options)
        module = cls(spec, **imported.options)
        return module, module._variables_from(spec, imported)

    @nn.nowrap
    def _spec_for(self, input_size: int | None) -> Spec:
        check_spec(self.spec)
        return self.spec  # `rnn` compares its `input_size` with the inputs.

    @nn.nowrap
    def _spec_of_stored(self, stored: Stored) -> Spec:
        return self.spec

    @nn.nowrap
    def _partitioning(self) -> Mapping[str, AxisNames] | None:
        return self.partitioning
