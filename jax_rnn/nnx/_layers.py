"""What every NNX stack and cell does, whichever spec it has."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar, TypeAlias

import jax
from flax import nnx
from jax.typing import DTypeLike

from jax_rnn._api.layers import CarryLike, Features
from jax_rnn._base.types import ArrayOrList, Implementation, PyTree
from jax_rnn._checks.arrays import as_features, as_float_dtype, as_key
from jax_rnn._checks.scalars import as_flag
from jax_rnn._flax import calls, drawing, exchange
from jax_rnn._flax.calls import StackResult, Zoneout, override
from jax_rnn._flax.exchange import Option
from jax_rnn._flax.stored import Layout, Weights, read_numbered, start_for
from jax_rnn._params import Carry, Initializer, StackParams
from jax_rnn._spec import Spec
from jax_rnn._weights.flat import as_params
from jax_rnn.nnx._boxes import BOXING, with_metadata
from jax_rnn.nnx._merging import MOST_CELLS_THAT_SORT_ALIKE, MergeCheck

Keys: TypeAlias = nnx.Rngs | nnx.RngStream | jax.Array


def _draw_key(rngs: Keys, stream: str) -> jax.Array:
    if isinstance(rngs, nnx.Rngs):
        return rngs[stream]()
    return rngs() if isinstance(rngs, nnx.RngStream) else as_key("rngs", rngs)


def _is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


class Weighted(nnx.Module):
    """Holds a spec and its parameters, as a tree or as one vector."""

    _numbered: ClassVar[bool]

    spec: Spec
    dtype: DTypeLike | None
    param_dtype: DTypeLike
    product_dtype: DTypeLike | None = None  # For a module that was pickled without it.
    implementation: Implementation

    def _build(self, spec: Spec, options: Mapping[str, Option]) -> None:
        """Draws the parameters, given the arguments of a subclass's constructor."""
        rngs = options["rngs"]
        if not isinstance(rngs, nnx.Rngs):
            raise TypeError(
                f"{type(self).__name__}: `rngs` must be an nnx.Rngs, got {type(rngs).__name__}. "
                "Pass rngs=nnx.Rngs(0)."
            )
        self.spec, self.in_features, self.hidden_features = spec, spec.input_size, spec.hidden_size
        for name in ("dtype", "param_dtype", "product_dtype", "implementation"):
            setattr(self, name, options[name])
        layout = self._layout()._replace(flat=as_flag("flat", options["flat"]))
        parts = ("kernel", "recurrent_kernel", "bias")
        initializers = {
            f"{part}_init": with_metadata(
                options[f"{part}_init"], options[f"{part}_metadata"], part
            )
            for part in parts
        }
        cells = drawing.draw_params(
            rngs.params(), spec, layout, self.param_dtype, initializers, BOXING,
            options.get("partitioning"),
        )  # fmt: skip
        extras = layout.write_extras(spec, as_float_dtype("param_dtype", self.param_dtype))
        for name, entry in {**cells, **extras}.items():
            setattr(self, name, nnx.data(jax.tree.map(nnx.Param, entry)))
        if len(cells.get("cells", ())) > MOST_CELLS_THAT_SORT_ALIKE:
            self._merge_check = nnx.data(MergeCheck())

    def _layout(self) -> Layout:
        return Layout(hasattr(self, "flat"), self._numbered)

    def _entries(self) -> dict[str, PyTree]:
        layout = self._layout()
        if layout.numbered and not layout.flat:
            read_numbered(self.cells)  # type: ignore[attr-defined]  # It names a bad restore.
        return {n: getattr(self, n) for n in layout.param_names(self.spec) + layout.extra_names()}

    def _weights(self) -> Weights:
        stored = jax.tree.map(lambda param: param[...], self._entries(), is_leaf=_is_variable)
        return self._layout().read(self.spec, stored)

    def _new_carry(
        self, input_shape: tuple[int, ...], rngs: Keys | None, carry_init: Initializer | None
    ) -> Carry:
        batch_shape, key = drawing.batch_shape_of(input_shape), None
        if carry_init is not None:
            if rngs is None:
                raise ValueError("initialize_carry: `carry_init` needs `rngs` to draw from.")
            key = _draw_key(rngs, "carry")
        elif self._layout().learns_start:
            return start_for(self._weights().start or (), batch_shape)
        return drawing.new_carry(self.spec, batch_shape, self.param_dtype, carry_init, key)

    def to_params(self) -> tuple[Spec, StackParams]:
        """Returns `(spec, params)` for `jax_rnn.rnn` and the exporters, with `params` a tree."""
        return self.spec, as_params(self.spec, self._weights().params)


class Layers(Weighted):
    """A stack's call."""

    # A module that was pickled before these existed has them switched off.
    layer_norm: bool = False
    zoneout: Zoneout = 0.0
    input_dropout: float = 0.0
    recurrent_dropout: float = 0.0
    learn_initial_carry: bool = False

    time_major: bool
    return_carry: bool
    keep_order: bool
    deterministic: bool
    checkpoint_every: int | None
    rngs: PyTree  # The dropout stream, if any rate is positive.

    def _build(self, spec: Spec, options: Mapping[str, Option]) -> None:
        for name in ("layer_norm", "learn_initial_carry"):
            setattr(self, name, as_flag(name, options[name]))
        for name in (
            "zoneout", "input_dropout", "recurrent_dropout", "time_major", "return_carry",
            "deterministic", "checkpoint_every",
        ):  # fmt: skip
            value = options[name]
            setattr(self, name, tuple(value) if isinstance(value, list) else value)
        self.keep_order = override(options["keep_order"], spec.reverse)
        self.rng_collection = calls.as_stream_name(options["rng_collection"])
        super()._build(spec, options)
        is_noisy = calls.noise_in_use(self, spec.dropout)
        self.rngs = nnx.data(options["rngs"][self.rng_collection].fork() if is_noisy else None)

    def __call__(
        self,
        inputs: Features,
        *,
        initial_carry: CarryLike | None = None,
        seq_lengths: ArrayOrList | None = None,
        mask: ArrayOrList | None = None,
        resets: ArrayOrList | None = None,
        reset_carry: CarryLike | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
        deterministic: bool | None = None,
        rngs: Keys | None = None,
    ) -> StackResult:
        """Runs the stack over sequences. Options that are `None` come from the constructor.

        Args:
            inputs: `[*batch, time, features]`, or time first with `time_major`.
            initial_carry: One entry for each layer and direction. Defaults to `initialize_carry`.
            seq_lengths: Real steps in each row. Later steps are skipped, and their outputs are 0.
            mask: `[*batch, time]`, false at steps to skip.
            resets: `[*batch, time]`, true where a new sequence starts.
            reset_carry: What a reset restores. Defaults to the learned carry, or else to zeros.
            return_carry: Whether to return the final carry too.
            time_major: Whether time is the first axis of `inputs`, `mask` and `resets`.
            reverse: Whether to run from each row's last real step to its first.
            keep_order: With `reverse`, whether outputs are in input order or in the order run.
            deterministic: Whether to turn dropout and zoneout off.
            rngs: Streams, a stream or a key for dropout, in place of the module's own.

        Returns:
            The last layer's outputs, or `(carry, outputs)` with `return_carry`.
        """
        return calls.run_sequence(
            self, self.spec, self._weights(), inputs, initial_carry,
            calls.Marks(seq_lengths, mask, resets), reset_carry=reset_carry,
            return_carry=return_carry, time_major=time_major, reverse=reverse,
            keep_order=override(keep_order, self.keep_order),
            dropout_key=self._dropout_key(deterministic, rngs),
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
        rngs: Keys | None = None,
    ) -> tuple[Carry, jax.Array]:
        """Advances every layer by one step, as `jax_rnn.step` does, and returns `(carry, y)`."""
        key = self._dropout_key(deterministic, rngs)
        calls.check_steppable(self, key)
        return calls.run_step(
            self, self.spec, self._weights(), carry, as_features("x", x), mask=mask, reset=reset,
            reset_carry=reset_carry, zoneout=self.zoneout, dropout_key=key,
        )  # fmt: skip

    def initialize_carry(
        self,
        input_shape: tuple[int, ...],
        rngs: Keys | None = None,
        carry_init: Initializer | None = None,
    ) -> Carry:
        """Returns a carry in at least float32, with one entry for each layer and direction.

        Args:
            input_shape: Shape of one step's input, `(*batch, features)`.
            rngs: Gives the `carry` key that `carry_init` needs.
            carry_init: Draws each array. Defaults to the learned carry, or else to zeros.
        """
        return self._new_carry(input_shape, rngs, carry_init)

    def to_params(self) -> tuple[Spec, StackParams]:
        """Returns `(spec, params)` for `jax_rnn.rnn` and the exporters, with `params` a tree.

        A module with norms, zoneout or a learned carry raises, and needs `to_research`.
        """
        spec, params, options = self.to_research()
        exchange.check_nothing_is_lost(options)
        return spec, params

    def to_research(self) -> tuple[Spec, StackParams, dict[str, Option]]:
        """Returns what `to_params` does, and keywords for `research.rnn` or `from_params`.

        They are the options in use. A learned carry is `reset_carry`, without batch axes.
        """
        weights = self._weights()
        params = as_params(self.spec, weights.params)
        return self.spec, params, exchange.research_options(self, weights)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` switch dropout and zoneout.

        Args:
            deterministic: Whether to turn them off.
        """
        self.deterministic = override(deterministic, self.deterministic)

    def _layout(self) -> Layout:
        return Layout(
            hasattr(self, "flat"), self._numbered, self.layer_norm, self.learn_initial_carry
        )

    def _load(self, imported: exchange.Imported) -> None:
        """Replaces the values of the parameters, and keeps their metadata."""

        def load(param: nnx.Param[jax.Array], value: jax.Array) -> None:
            param[...] = value

        stored = imported.stored(self.spec, self._layout(), self.param_dtype)
        jax.tree.map(load, self._entries(), stored, is_leaf=_is_variable)

    def _dropout_key(self, deterministic: bool | None, rngs: Keys | None) -> jax.Array | None:
        if not calls.noise_in_use(self, self.spec.dropout):
            return None
        if as_flag("deterministic", override(deterministic, self.deterministic)):
            return None
        return _draw_key(self.rngs if rngs is None else rngs, self.rng_collection)
