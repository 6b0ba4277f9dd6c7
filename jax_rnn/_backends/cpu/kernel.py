"""The hand-written kernel: one layer, in both directions, a call."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._backends.cpu import runtime
from jax_rnn._backends.layer_kernel import LayerKernel
from jax_rnn._base.rounding import rounded
from jax_rnn._engine.call import Call
from jax_rnn._params import CellParams, LSTMCarry
from jax_rnn._spec import ElmanSpec, GatedSpec, GRUSpec, LSTMSpec, Spec
from jax_rnn._transforms.kernel import Operands, PerOperand, Results
from jax_rnn._weights.packed import PackedCell

_FIRST_CACHE_FLOATS = 8192
# As in ffi/cpu/cells/layer.h.
_LSTM, _GRU, _TANH, _RELU = range(4)
_SAVED_VECTORS: dict[int | None, int] = {_LSTM: 5, _GRU: 4, _TANH: 0, _RELU: 0}


def _cell(spec: Spec) -> int | None:
    """The kernel's number for the cell, or None if it has none."""
    if isinstance(spec, ElmanSpec):
        return _TANH if spec.nonlinearity == "tanh" else _RELU
    return _LSTM if isinstance(spec, LSTMSpec) else _GRU if isinstance(spec, GRUSpec) else None


def _sums(spec: Spec) -> int:
    assert isinstance(spec, GatedSpec)
    return spec.num_gates * spec.hidden_size


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def _in_memory_order(call: Call, steps: Any) -> Any:
    """Swaps batch and time if that undoes the user's layout. It is its own inverse."""
    return steps.swapaxes(1, 2) if call.settings.time_major and steps is not None else steps


def _cell_arrays(params: CellParams | PackedCell, carry: Any) -> list[Any]:
    c, h = carry if isinstance(carry, LSTMCarry) else (None, carry)
    if isinstance(params, PackedCell):
        return [params.matrices, None, params.vectors, None, None, c, h]
    return [params.w_ih, params.w_hh, params.b_ih, params.b_hh, params.peephole, c, h]


def _state_arrays(carry: Any) -> list[Any]:
    return [leaf for s in carry for leaf in (s if isinstance(s, LSTMCarry) else (None, s))]


def _as_carry(arrays: list[Any]) -> tuple[Any, ...]:
    pairs = zip(arrays[::2], arrays[1::2], strict=True)
    return tuple(h if c is None else LSTMCarry(c, h) for c, h in pairs)


def _launch(
    target: str, call: Call, operands: Operands, extra: list[Any], results: list[Any]
) -> Any:
    """Calls a handler. The order of buffers is described in ffi/cpu/binding.cc.

    None in a list is a buffer that is left out. The handler learns which those are from a bit mask.
    """
    spec, cell = call.spec, _cell(call.spec)
    assert cell is not None
    arguments = [_in_memory_order(call, operands.inputs), operands.mask, operands.restarts]
    fresh = operands.fixed or [None] * spec.num_directions
    for params, carry, reset in zip(operands.weights, operands.carry, fresh, strict=True):
        arguments += _cell_arrays(params, carry) + _state_arrays([reset])
    arguments += extra

    def present(buffers: list[Any]) -> np.int64:
        return np.int64(sum(1 << i for i, buffer in enumerate(buffers) if buffer is not None))

    types = [jax.ShapeDtypeStruct(r.shape, r.dtype) for r in results if r is not None]
    values = iter(
        jax.ffi.ffi_call(target, types)(
            *(argument for argument in arguments if argument is not None),
            arguments=present(arguments),
            results=present(results),
            cell=np.int64(cell),
            directions=np.int64(spec.num_directions),
            reverse=spec.reverse,
            time_major=call.settings.time_major,
            forget_bias=np.float32(getattr(spec, "forget_bias", 0.0)),
            cell_clip=np.float32(getattr(spec, "cell_clip", None) or np.inf),
            format=np.int64(runtime.FORMATS[call.settings.product_dtype]),
            packed_units=np.int64(spec.hidden_size if call.is_packed else 0),
            balanced=call.is_packed and operands.weights[0].layout.is_balanced,
        )
    )
    return [None if result is None else next(values) for result in results]


def _most_outer_products(spec: Spec) -> int:
    """With more rows, the kernel's own product repays a second pass over the matrices."""
    floats = _sums(spec) * (spec.input_size + spec.hidden_size)
    return 4 if floats <= _FIRST_CACHE_FLOATS else 16


def _factors_width(spec: Spec) -> int:
    """An odd number of cache lines, as in ffi/cpu/cells/layer.h."""
    floats = 2 * _sums(spec) + spec.hidden_size + spec.input_size
    return (-(-floats // 16) | 1) * 16


def _add_matrix_gradients(spec: Spec, gradients: CellParams, factors: jax.Array) -> CellParams:
    """Completes a single step's gradients from the kernel's `factors`, `[G, B, 1, *]`.

    A scan over `step` adds these up. XLA fuses outer products with that sum, so it passes over the
    matrices once, but not a `dot`. The kernel copies x and h into `factors` because the fusion is
    not vectorized if it also holds the scan's slicing of them.
    """
    sums = _sums(spec)
    ends = np.cumsum([sums, spec.input_size, sums, spec.hidden_size])
    rows = [jnp.split(row[:, 0], ends, axis=-1) for row in jnp.unstack(factors, axis=1)]
    w_ih, w_hh = (
        functools.reduce(jnp.add, (row[i][:, :, None] * row[i + 1][:, None] for row in rows))
        for i in (0, 2)
    )
    return gradients._replace(w_ih=w_ih, w_hh=w_hh)


class CpuKernel(LayerKernel):
    """Its residuals are separable by row."""

    name = "cpu"
    platform = "cpu"

    def unavailable(self) -> str | None:
        return runtime.unavailable()

    def refusal(self, call: Call) -> str | None:
        spec = call.spec
        if _cell(spec) is None:
            return f"there is no hand-written kernel for a {type(spec).__name__}"
        if call.state_dtype != np.float32:
            return f"the kernel computes in float32, and the call has {call.state_dtype}"
        if getattr(spec, "proj_size", None) is not None:
            return "the hand-written kernel has no projection (`proj_size`)"
        if not getattr(spec, "reset_after", True):
            return "the hand-written kernel has no GRU with `reset_after=False`"
        for name, usual in (("gate_fn", jax.nn.sigmoid), ("activation_fn", jnp.tanh)):
            if getattr(spec, name, None) not in (None, usual):
                return f"the hand-written kernel cannot run a custom `{name}`"
        return None

    def describe(self, call: Call) -> str:
        weights = " on packed weights" if call.is_packed else ""
        return f"the native kernel{weights}, {runtime.describe(call.settings.product_dtype)}"

    def compute_dtype(self, call: Call) -> np.dtype:
        return np.dtype(np.float32)

    def residual_types(self, call: Call, steps: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        spec = call.spec
        width = _SAVED_VECTORS[_cell(spec)] * spec.hidden_size
        # Not floats: skipped steps are never written, and must not trip `jax_debug_nans`.
        saved = jax.ShapeDtypeStruct((spec.num_directions, steps, width), np.uint32)
        return (saved,) if width else ()

    def _run(self, target: str, call: Call, operands: Operands, saved: Any) -> tuple[Results, Any]:
        shape = _in_memory_order(call, operands.inputs).shape
        outputs = _floats(*shape[:-1], call.spec.output_size)
        results = [outputs, saved, *_state_arrays(operands.carry)]
        outputs, saved, *states = _launch(target, call, operands, [], results)
        return Results(_as_carry(states), _in_memory_order(call, outputs)), saved

    def infer(self, call: Call, operands: Operands) -> Results:
        return self._run("jax_rnn_cpu_infer", call, operands, None)[0]

    def forward(self, call: Call, operands: Operands) -> tuple[Results, tuple[jax.Array, ...]]:
        *rows, steps, _ = operands.inputs.shape
        types = self.residual_types(call, steps)
        saved = jax.ShapeDtypeStruct((*rows, *types[0].shape), types[0].dtype) if types else None
        results, saved = self._run("jax_rnn_cpu_forward", call, operands, saved)
        return results, () if saved is None else (saved,)

    def backward(
        self,
        call: Call,
        operands: Operands,
        outputs: jax.Array,
        residuals: tuple[jax.Array, ...],
        cotangents: Results,
        wanted: PerOperand,
    ) -> PerOperand:
        for_weights, for_inputs = any(wanted.weights), any(wanted.inputs)
        spec, (groups, rows, steps, _) = call.spec, operands.inputs.shape
        matrices_in_xla = for_weights and steps == 1 and rows <= _most_outer_products(spec)

        # What the kernel does not read is left out, so that a scan over `step` need not keep it.
        needed = outputs if steps > 1 or not residuals else None
        without_c = operands._replace(carry=tuple(_state_arrays(operands.carry)[1::2]))
        extra = [_in_memory_order(call, steps) for steps in (needed, cotangents.outputs)]
        extra += [residuals[0] if residuals else None, *_state_arrays(cotangents.carry)]
        inputs = _in_memory_order(call, operands.inputs)
        width = _factors_width(spec)
        results = []
        for params, state in zip(operands.weights, operands.carry, strict=True):
            own = params._replace(w_ih=None, w_hh=None) if matrices_in_xla else params
            types = jax.tree.map(
                lambda a: _floats(groups, *a.shape[1:]) if for_weights else None, own
            )
            # The directions run at once, so each writes the inputs' gradient to its own buffer.
            results += [inputs if for_inputs else None, *_cell_arrays(types, state)]
            results.append(_floats(*inputs.shape[:-1], width) if matrices_in_xla else None)
            results += _state_arrays([state if any(wanted.fixed) else None])
        values = _launch("jax_rnn_cpu_backward", call, without_c, extra, results)

        weights, shares, states, resets = [], [], [], []
        for direction in range(spec.num_directions):
            share, *arrays, c, h, factors, reset_c, reset_h = values[11 * direction :][:11]
            w_ih, w_hh, b_ih, b_hh, peephole = arrays
            cell = CellParams(w_ih, w_hh, b_ih, b_hh, peephole=peephole)
            if matrices_in_xla:
                factors = (
                    rounded(factors, call.settings.product_dtype)
                    if call.settings.product_dtype
                    else factors
                )
                cell = _add_matrix_gradients(spec, cell, _in_memory_order(call, factors))
            weights.append(cell)
            shares.append(_in_memory_order(call, share))
            states += [c, h]
            resets += [reset_c, reset_h]
        d_inputs = functools.reduce(jnp.add, shares) if for_inputs else None
        return PerOperand(tuple(weights), d_inputs, _as_carry(states), _as_carry(resets))
