"""What every Linen stack and cell does, whichever spec it has."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike

from jax_rnn._api.layers import CarryLike, Features
from jax_rnn._base.types import ArrayOrList, Implementation, PyTree, Shape
from jax_rnn._checks.arrays import as_features, as_float_dtype, as_key
from jax_rnn._checks.scalars import as_flag
from jax_rnn._flax import calls, drawing, exchange
from jax_rnn._flax.boxes import AxisNames
from jax_rnn._flax.calls import StackResult, Zoneout, override
from jax_rnn._flax.exchange import Option
from jax_rnn._flax.stored import START, Layout, Stored, Weights, read_start, start_for
from jax_rnn._params import Carry, Initializer, StackParams
from jax_rnn._spec import Spec
from jax_rnn._weights.flat import as_params
from jax_rnn.linen._boxes import BOXING


class Weighted(nn.Module):
    """Creates a spec's parameters at the first input, as a tree or as one vector."""

    _numbered: ClassVar[bool]

    _: dataclasses.KW_ONLY
    flat: bool = False
    kernel_init: Initializer = drawing.KERNEL_INIT
    recurrent_kernel_init: Initializer = drawing.RECURRENT_KERNEL_INIT
    bias_init: Initializer = drawing.BIAS_INIT
    carry_init: Initializer | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    product_dtype: DTypeLike | None = None
    implementation: Implementation = None

    @nn.nowrap
    def _spec_for(self, input_size: int | None) -> Spec:
        """The spec for inputs of this size. With None, any spec that has the right carry."""
        raise NotImplementedError

    @nn.nowrap
    def _spec_of_stored(self, stored: Stored) -> Spec:
        raise NotImplementedError

    @nn.nowrap
    def _layout(self) -> Layout:
        return Layout(as_flag("flat", self.flat), self._numbered)

    @nn.nowrap
    def _partitioning(self) -> Mapping[str, AxisNames] | None:
        return None

    @nn.nowrap
    def to_params(self, params: Stored) -> tuple[Spec, StackParams]:
        """Returns `(spec, params)` for `jax_rnn.rnn` and the exporters, with `params` a tree.

        Args:
            params: This module's part of the `params` collection, or its whole variables.
        """
        spec, weights = self._exported(params)
        return spec, as_params(spec, weights.params)

    @nn.nowrap
    def _exported(self, params: Stored) -> tuple[Spec, Weights]:
        stored, layout = nn.unbox(params.get("params", params)), self._layout()
        for name in layout.param_names(self._spec_for(None)) + layout.extra_names():
            if name not in stored:
                raise ValueError(
                    f"to_params: `params` has the keys {list(stored)}, but this module stores "
                    f"{name!r}. Pass the module's own part of the tree, and check `flat`."
                )
        spec = self._spec_of_stored(stored)
        return spec, layout.read(spec, stored)

    @nn.compact
    def _spec_and_weights(self, name: str, x: jax.Array) -> tuple[Spec, Weights]:
        if not x.shape:
            raise ValueError(f"`{name}` is a scalar, but needs a last axis of features.")
        spec, layout = self._spec_for(x.shape[-1]), self._layout()
        names = ("kernel_init", "recurrent_kernel_init", "bias_init")
        initializers = {name: getattr(self, name) for name in names}
        drawn: dict[str, PyTree] = {}

        def draw(name: str, key: jax.Array) -> PyTree:
            if not drawn:  # The first key draws every cell, as in `jax_rnn.init`.
                options = self.param_dtype, initializers, BOXING, self._partitioning()
                drawn.update(drawing.draw_params(key, spec, layout, *options))
            return drawn[name]

        # `self.param` would trace `draw` at every call to check shapes, which `rnn` does better.
        for name in layout.param_names(spec):
            if not self.has_variable("params", name):
                self.param(name, functools.partial(draw, name))
        self._create_extras(spec)
        return spec, layout.read(spec, nn.unbox(self.variables.get("params", {})))

    @nn.nowrap
    def _create_extras(self, spec: Spec) -> None:
        """Creates the norms and the learned carry, which take no key from the `params` stream."""
        layout = self._layout()
        for name in layout.extra_names():
            if self.has_variable("params", name):
                continue
            if not self.is_mutable_collection("params"):
                raise ValueError(
                    f"{type(self).__name__} stores {name!r} with these options, but the variables "
                    "have none. Use the options that they were made with."
                )
            dtype = as_float_dtype("param_dtype", self.param_dtype)
            start = self._new_carry(None, ()) if layout.learns_start else None
            self.put_variable("params", name, layout.write_extras(spec, dtype, None, start)[name])

    @nn.nowrap
    def _new_carry(self, rng: jax.Array | None, batch_shape: Shape) -> Carry:
        spec = self._spec_for(None)
        return drawing.new_carry(spec, batch_shape, self.param_dtype, self.carry_init, rng)


class Layers(Weighted):
    """A stack's call."""

    _: dataclasses.KW_ONLY
    layer_norm: bool = False
    zoneout: Zoneout = 0.0
    input_dropout: float = 0.0
    recurrent_dropout: float = 0.0
    learn_initial_carry: bool = False
    time_major: bool = False
    return_carry: bool = False
    keep_order: bool | None = False
    deterministic: bool | None = None
    rng_collection: str = "dropout"
    checkpoint_every: int | None = None

    def __call__(
        self,
        inputs: Features,
        *,
        initial_carry: CarryLike | None = None,
        init_key: jax.Array | None = None,
        seq_lengths: ArrayOrList | None = None,
        mask: ArrayOrList | None = None,
        resets: ArrayOrList | None = None,
        reset_carry: CarryLike | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
        deterministic: bool | None = None,
    ) -> StackResult:
        """Runs the stack over sequences. Options that are `None` come from the attributes.

        Args:
            inputs: `[*batch, time, features]`, or time first with `time_major`.
            initial_carry: One entry for each layer and direction. Defaults to `initialize_carry`.
            init_key: The key for `carry_init`. Defaults to `jax.random.key(0)`.
            seq_lengths: Real steps in each row. Later steps are skipped, and their outputs are 0.
            mask: `[*batch, time]`, false at steps to skip.
            resets: `[*batch, time]`, true where a new sequence starts.
            reset_carry: What a reset restores. Defaults to the learned carry, or else to zeros.
            return_carry: Whether to return the final carry too.
            time_major: Whether time is the first axis of `inputs`, `mask` and `resets`.
            reverse: Whether to run from each row's last real step to its first.
            keep_order: With `reverse`, whether outputs are in input order or in the order run.
            deterministic: Whether to turn dropout and zoneout off. Needed, here or as an attribute,
                if any of their rates is positive.

        Returns:
            The last layer's outputs, or `(carry, outputs)` with `return_carry`.
        """
        x = as_features("inputs", inputs)
        spec, weights = self._spec_and_weights("inputs", x)
        if initial_carry is None and self.carry_init is not None and weights.start is None:
            batch_shape = calls.batch_shape(x.shape, override(time_major, self.time_major))
            key = None if init_key is None else as_key("init_key", init_key)
            initial_carry = self._new_carry(key, batch_shape)
        keep_order = override(keep_order, override(self.keep_order, spec.reverse))
        return calls.run_sequence(
            self, spec, weights, x, initial_carry, calls.Marks(seq_lengths, mask, resets),
            reset_carry=reset_carry, return_carry=return_carry, time_major=time_major,
            reverse=reverse, keep_order=keep_order,
            dropout_key=self._dropout_key(spec, deterministic),
        )  # fmt: skip

    def step(
        self,
        carry: CarryLike | None,
        x: Features,
        *,
        mask: ArrayOrList | None = None,
        reset: ArrayOrList | None = None,
        reset_carry: CarryLike | None = None,
        deterministic: bool | None = None,
    ) -> tuple[Carry, jax.Array]:
        """Advances every layer by one step, as `jax_rnn.step` does, and returns `(carry, y)`."""
        array = as_features("x", x)
        spec, weights = self._spec_and_weights("x", array)
        key = self._dropout_key(spec, deterministic)
        calls.check_steppable(self, key)
        return calls.run_step(
            self, spec, weights, carry, array, mask=mask, reset=reset, reset_carry=reset_carry,
            zoneout=self.zoneout, dropout_key=key,
        )  # fmt: skip

    @nn.nowrap
    def initialize_carry(self, rng: jax.Array | None, input_shape: tuple[int, ...]) -> Carry:
        """Returns a carry in at least float32, with one entry for each layer and direction.

        With `learn_initial_carry` it is the learned one, so the module must be bound.

        Args:
            rng: The key for `carry_init`. The default carry is zeros and needs none.
            input_shape: Shape of one step's input, `(*batch, features)`.
        """
        batch_shape = drawing.batch_shape_of(input_shape)
        if not self._layout().learns_start:
            return self._new_carry(rng, batch_shape)
        if self.scope is None:
            raise ValueError(
                "With `learn_initial_carry` the carry is a parameter, which an unbound module "
                "lacks. Call `module.bind(variables).initialize_carry(...)`."
            )
        spec = self._spec_for(None)
        self._create_extras(spec)
        return start_for(
            read_start(spec, nn.unbox(self.get_variable("params", START))), batch_shape
        )

    @nn.nowrap
    def to_params(self, params: Stored) -> tuple[Spec, StackParams]:
        """Returns `(spec, params)` for `jax_rnn.rnn` and the exporters, with `params` a tree.

        A module with norms, zoneout or a learned carry raises, and needs `to_research`.

        Args:
            params: This module's part of the `params` collection, or its whole variables.
        """
        spec, tree, options = self.to_research(params)
        exchange.check_nothing_is_lost(options)
        return spec, tree

    @nn.nowrap
    def to_research(self, params: Stored) -> tuple[Spec, StackParams, dict[str, Option]]:
        """Returns what `to_params` does, and keywords for `research.rnn` or `from_params`.

        They are the options in use. A learned carry is `reset_carry`, without batch axes.
        """
        spec, weights = self._exported(params)
        return spec, as_params(spec, weights.params), exchange.research_options(self, weights)

    @nn.nowrap
    def _layout(self) -> Layout:
        flags = ("flat", "_numbered", "layer_norm", "learn_initial_carry")
        return Layout(*(as_flag(name, getattr(self, name)) for name in flags))

    @nn.nowrap
    def _variables_from(self, spec: Spec, imported: exchange.Imported) -> dict[str, Stored]:
        """The imported weights, in the boxes that `init` would give them."""
        stored = imported.stored(spec, self._layout(), self.param_dtype)
        x = jnp.zeros(spec.input_size)
        first = jax.eval_shape(
            lambda: self.init(jax.random.key(0), "x", x, method=Weighted._spec_and_weights)
        )
        return nn.meta.replace_boxed(first, {"params": stored})

    @nn.nowrap
    def _dropout_key(self, spec: Spec, deterministic: bool | None) -> jax.Array | None:
        deterministic = override(deterministic, self.deterministic)
        if not (noise := calls.noise_in_use(self, spec.dropout)):
            return None
        if deterministic is None:
            raise ValueError(
                f"{type(self).__name__}: `{noise[0]}` is positive, so `deterministic` is needed. "
                "Pass False to train or True to evaluate, to the call or the constructor."
            )
        if as_flag("deterministic", deterministic):
            return None
        return self.make_rng(calls.as_stream_name(self.rng_collection))
