"""Recurrent stacks and cells as Linen modules."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.nn import initializers
from jax.typing import ArrayLike, DTypeLike

from jax_rnn import _flax_common as common
from jax_rnn._checks import as_float_array, as_key
from jax_rnn._flat import from_flat, spec_of_flat, to_flat
from jax_rnn._flax_common import Carry
from jax_rnn._params import Initializer, Params
from jax_rnn._spec import ElmanSpec, GRUSpec, LSTMSpec, Spec, as_flag, as_size
from jax_rnn._state import check_params
from jax_rnn._types import Activation


class _Weights(nn.Module):
    """Creates a spec's parameters at the first input, as a tree or as one vector."""

    _spec_type: ClassVar[Any]

    features: int
    _: dataclasses.KW_ONLY
    bias: bool = True
    flat: bool = False
    kernel_init: Initializer = common.LECUN_NORMAL
    recurrent_kernel_init: Initializer = common.ORTHOGONAL
    bias_init: Initializer = initializers.zeros
    carry_init: Initializer | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    implementation: str | None = None

    @nn.nowrap
    def spec(self, input_size: int) -> Spec:
        """Returns the spec of this module for inputs with `input_size` features."""
        shared = {field.name for field in dataclasses.fields(self._spec_type)} & {
            field.name for field in dataclasses.fields(self)
        }
        options = {name: getattr(self, name) for name in shared}
        return self._spec_type(input_size, as_size("features", self.features), **options)

    @nn.nowrap
    def to_params(self, params: Mapping[str, Any]) -> tuple[Spec, Params]:
        """Returns `(spec, params)` for `jax_rnn.rnn` and the exporters, with `params` a tree.

        Args:
            params: This module's part of the `params` collection, or its whole variables.
        """
        params = params.get("params", params)
        if self._param_name not in params:
            raise ValueError(
                f"to_params: `params` has the keys {list(params)}, but this module stores "
                f"{self._param_name!r}. Pass the module's own part of the tree, and check `flat`."
            )
        stored = params[self._param_name]
        if self.flat:
            spec = spec_of_flat(self.spec, stored, "params")
            return spec, from_flat(spec, stored)
        tree = common.from_named(stored)
        spec = self.spec(tree[0].w_ih.shape[-1])
        check_params(spec, tree)
        return spec, tree

    @property
    def _param_name(self) -> str:
        return "flat" if as_flag("flat", self.flat) else "cells"

    @nn.nowrap
    def _stored(self, spec: Spec, params: Params) -> Any:
        return to_flat(spec, params) if self.flat else common.to_named(params)

    @nn.compact
    def _spec_and_params(
        self, inputs: ArrayLike, name: str = "inputs"
    ) -> tuple[Spec, Params | jax.Array]:
        spec = self.spec(common.feature_count(name, inputs))

        def draw(key: jax.Array) -> Any:
            params = common.draw_params(
                key,
                spec,
                self.param_dtype,
                kernel_init=self.kernel_init,
                recurrent_kernel_init=self.recurrent_kernel_init,
                bias_init=self.bias_init,
            )
            return self._stored(spec, params)

        # `self.param` would trace `draw` at every call to check shapes, which `rnn` does better.
        if self.has_variable("params", self._param_name):
            stored = nn.unbox(self.get_variable("params", self._param_name))
        else:
            stored = self.param(self._param_name, draw)
        return spec, stored if self.flat else common.from_named(stored)

    @nn.nowrap
    def _carry(self, rng: jax.Array | None, input_shape: tuple[int, ...]) -> Carry:
        spec = self.spec(1)  # the carry does not depend on the input size
        return common.new_carry(spec, input_shape, self.param_dtype, self.carry_init, rng)


class _Stack(_Weights):
    num_layers: int = 1
    _: dataclasses.KW_ONLY
    bidirectional: bool = False
    reverse: bool = False
    dropout: float = 0.0
    time_major: bool = False
    return_carry: bool = False
    keep_order: bool = False
    deterministic: bool | None = None
    rng_collection: str = "dropout"
    checkpoint_every: int | None = None

    @classmethod
    def from_params(
        cls, spec: Spec, params: Params | jax.Array, **options: Any
    ) -> tuple[Self, dict[str, Any]]:
        """Builds a module that computes what `jax_rnn.rnn(spec, params, ...)` does.

        Args:
            spec: A spec of this module's cell type, such as `jax_rnn.convert` returns.
            params: Its parameters, as a tree or a flat vector.
            **options: Further attributes, such as `flat` or `return_carry`.

        Returns:
            The module, and the variables to pass to its `apply`.
        """
        defaults, vector = common.import_params(cls, spec, params)
        module = cls(spec.hidden_size, **(defaults | options))
        tree = from_flat(spec, vector.astype(module.param_dtype))
        return module, {"params": {module._param_name: module._stored(spec, tree)}}

    def __call__(
        self,
        inputs: ArrayLike,
        *,
        initial_carry: Carry | None = None,
        init_key: jax.Array | None = None,
        seq_lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
        deterministic: bool | None = None,
    ) -> Any:
        """Runs the stack over sequences. Options that are `None` come from the attributes.

        Args:
            inputs: `[*batch, time, features]`, or time first with `time_major`.
            initial_carry: One entry for each layer and direction. Defaults to `initialize_carry`.
            init_key: The key for `carry_init`. Defaults to `jax.random.key(0)`.
            seq_lengths: Real steps in each row. Later steps are skipped, and their outputs are 0.
            mask: `[*batch, time]`, false at steps to skip.
            resets: `[*batch, time]`, true where a new sequence starts from zeros.
            return_carry: Whether to return the final carry too.
            time_major: Whether time is the first axis of `inputs`, `mask` and `resets`.
            reverse: Whether to run from each row's last real step to its first.
            keep_order: With `reverse`, whether outputs are in input order or in the order run.
            deterministic: Whether to turn dropout off. Needed, here or as an attribute, if
                `dropout` is positive.

        Returns:
            The last layer's outputs, or `(carry, outputs)` with `return_carry`.
        """
        if initial_carry is None and self.carry_init is not None:
            shape = as_float_array("inputs", inputs).shape
            time_first = common.override(time_major, self.time_major)
            step_shape = shape[1:] if time_first else shape[:-2] + shape[-1:]
            key = None if init_key is None else as_key("init_key", init_key)
            initial_carry = self._carry(key, step_shape)
        return common.run_sequence(
            self,
            *self._spec_and_params(inputs),
            inputs,
            initial_carry,
            seq_lengths=seq_lengths,
            mask=mask,
            resets=resets,
            return_carry=return_carry,
            time_major=time_major,
            reverse=reverse,
            keep_order=keep_order,
            dropout_key=self._dropout_key(deterministic),
        )

    def step(
        self,
        carry: Carry,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        deterministic: bool | None = None,
    ) -> tuple[Carry, jax.Array]:
        """Advances every layer by one step, as `jax_rnn.step` does, and returns `(carry, y)`."""
        key = self._dropout_key(deterministic)
        return common.run_step(
            self, *self._spec_and_params(x, "x"), carry, x, mask=mask, reset=reset, dropout_key=key
        )

    @nn.nowrap
    def initialize_carry(self, rng: jax.Array | None, input_shape: tuple[int, ...]) -> Carry:
        """Returns a carry in `param_dtype`, with one entry for each layer and direction.

        Args:
            rng: The key for `carry_init`. The default carry is zeros and needs none.
            input_shape: Shape of one step's input, `(*batch, features)`.
        """
        return self._carry(rng, input_shape)

    @nn.nowrap
    def _dropout_key(self, deterministic: bool | None) -> jax.Array | None:
        deterministic = common.override(deterministic, self.deterministic)
        if not self.dropout:
            return None
        if deterministic is None:
            raise ValueError(
                f"{type(self).__name__}: `dropout` is {self.dropout}, so `deterministic` is "
                "needed. Pass False to train or True to evaluate, to the call or the constructor."
            )
        if as_flag("deterministic", deterministic):
            return None
        return self.make_rng(common.as_stream_name(self.rng_collection))


class _Cell(_Weights, nn.RNNCellBase):
    def __call__(
        self,
        carry: Carry,
        inputs: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
    ) -> tuple[Carry, jax.Array]:
        """Runs one step on `inputs`, `[*batch, features]`, and returns `(carry, y)`.

        Rows where `mask` is false keep their carry; rows where `reset` is true start from zeros.
        """
        (carry,), y = common.run_step(
            self, *self._spec_and_params(inputs), (carry,), inputs, mask=mask, reset=reset
        )
        return carry, y

    @nn.nowrap
    def initialize_carry(self, rng: jax.Array | None, input_shape: tuple[int, ...]) -> Carry:
        """Returns the carry for inputs of `input_shape`: zeros, or drawn by `carry_init`."""
        return self._carry(rng, input_shape)[0]

    @property
    def num_feature_axes(self) -> int:
        """The number of trailing axes of the input that are features."""
        return 1


class _LSTMOptions(nn.Module):
    _spec_type: ClassVar[Any] = LSTMSpec

    _: dataclasses.KW_ONLY
    proj_size: int | None = None
    peephole: bool = False
    forget_bias: float = 0.0
    cell_clip: float | None = None
    proj_clip: float | None = None
    gate_fn: Activation | None = None
    activation_fn: Activation | None = None


class _GRUOptions(nn.Module):
    _spec_type: ClassVar[Any] = GRUSpec

    _: dataclasses.KW_ONLY
    reset_after: bool = True
    gate_fn: Activation | None = None
    activation_fn: Activation | None = None


class _ElmanOptions(nn.Module):
    _spec_type: ClassVar[Any] = ElmanSpec

    _: dataclasses.KW_ONLY
    nonlinearity: str = "tanh"


class LSTM(_LSTMOptions, _Stack):
    """A fused stack of LSTM layers. The input size is that of the first input.

    Every keyword of `LSTMSpec` is an attribute too. The carry has one `(c, h)` for each layer and
    direction.

    Attributes:
        features: Units in each layer and direction.
        num_layers: Layers in the stack.
        flat: Whether to store one opaque vector in place of a tree.
        kernel_init: Draws each gate's `[in, features]` input matrix.
        recurrent_kernel_init: Draws each gate's recurrent matrix.
        bias_init: Draws the input biases.
        carry_init: Draws the default carry. `None` gives zeros.
        dtype: The type to compute in. `None` promotes the inputs with the parameters.
        param_dtype: The type of the parameters and of the default carry.
        time_major: Default for a call: time is the first axis.
        return_carry: Default for a call: return `(carry, outputs)`.
        keep_order: Default for a call: with `reverse`, keep the outputs in input order.
        deterministic: Default for a call: turn dropout off.
        rng_collection: The stream that dropout draws on.
        checkpoint_every: As in `jax_rnn.rnn`.
        implementation: As in `jax_rnn.rnn`.
    """


class GRU(_GRUOptions, _Stack):
    """A fused stack of GRU layers, with the attributes of `LSTM` and the keywords of `GRUSpec`."""


class Elman(_ElmanOptions, _Stack):
    """A fused stack of Elman layers, with the attributes of `LSTM` and those of `ElmanSpec`."""


class LSTMCell(_LSTMOptions, _Cell):
    """An LSTM cell for `nn.RNN` and `nn.Bidirectional`. Its carry is `(c, h)`.

    It stores the parameters of a one-layer `LSTM`, and has its attributes apart from those that
    concern layers, direction, time and dropout.
    """


class GRUCell(_GRUOptions, _Cell):
    """A GRU cell for `nn.RNN` and `nn.Bidirectional`: one step of a one-layer `GRU`."""


class ElmanCell(_ElmanOptions, _Cell):
    """An Elman cell for `nn.RNN` and `nn.Bidirectional`: one step of a one-layer `Elman`."""
