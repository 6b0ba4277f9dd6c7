"""`"chunked"`: a loop over spans of a few chunks, which reads and writes arrays where they lie.

A gradient runs the states forward again and keeps one for each span. Then it differentiates each
span in turn, so only one span's intermediate arrays exist at a time.

A reset inside a chunk is a mask on its products, and 0 times NaN is NaN. So a head's step that is
not finite is skipped, and NaN is put back afterwards, as far as its sequence reaches.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from jax_rnn._backends.matrix.chunk import only_finite, run_chunks
from jax_rnn._backends.matrix.definition import Flags, Operands, Options, Results
from jax_rnn._backends.matrix.spoiling import Sequences, finite_heads, usable_steps, with_nan
from jax_rnn._base.sharding import vary_like
from jax_rnn._base.types import PyTree
from jax_rnn._cells.matrix_step import MatrixInputs, sum_heads

# The steps in a chunk, and the most chunks in a span. A CPU pays for arithmetic and for leaving
# its cache, and an accelerator for each launch.
_SIZES_ON_A_CPU = 16, 1
_SIZES_ELSEWHERE = 64, 4
_LARGE_STATE = 64 * 64  # With more entries in a head, chunks on a CPU are twice as long.


@dataclasses.dataclass(frozen=True)
class _Spans:
    """Equal spans of `[rows, time, ...]` arrays. The last one overlaps the one before it."""

    steps: int
    chunk: int
    length: int  # Of a span, in steps.
    reverse: bool

    @classmethod
    def covering(cls, operands: Operands, reverse: bool, platform: str) -> Self:
        steps, entries = operands.inputs.value.shape[1], math.prod(operands.state.shape[2:])
        chunk, chunks = _SIZES_ON_A_CPU if platform == "cpu" else _SIZES_ELSEWHERE
        if platform == "cpu" and not jax.export.is_symbolic_dim(entries) and entries > _LARGE_STATE:
            chunk *= 2
        if not jax.export.is_symbolic_dim(steps):
            chunk = min(chunk, max(2, 1 << (steps - 1).bit_length()))
            count = -(-steps // (chunk * chunks))
            chunks = -(-steps // (chunk * count))
        return cls(steps, chunk, chunk * chunks, reverse)

    @property
    def numbers(self) -> jax.Array:
        return jnp.arange((self.steps + self.length - 1) // self.length, dtype=jnp.int32)

    @property
    def _padding(self) -> int:
        is_symbolic = jax.export.is_symbolic_dim(self.steps)
        return self.length if is_symbolic else max(0, self.length - self.steps)

    def padded(self, tree: PyTree) -> PyTree:
        """Makes room for one span, with zeros that are run last."""
        room = (self._padding, 0) if self.reverse else (0, self._padding)
        return jax.tree.map(lambda a: jnp.pad(a, [(0, 0), room, *[(0, 0)] * (a.ndim - 2)]), tree)

    def trimmed(self, tree: PyTree) -> PyTree:
        """Undoes `padded`."""
        first = self._padding if self.reverse else 0
        return jax.tree.map(lambda a: lax.slice_in_dim(a, first, first + self.steps, axis=1), tree)

    def _place(self, number: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Where a span starts in memory, and how many of its steps the one before it has run."""
        last = jnp.asarray(self.steps + self._padding - self.length, jnp.int32)
        start = jnp.minimum(number * self.length, last)
        return last - start if self.reverse else start, number * self.length - start

    def is_new(self, number: jax.Array) -> jax.Array:
        """`[1, length, 1, 1]` flags of the steps that are the span's own."""
        return lax.broadcasted_iota(jnp.int32, (1, self.length, 1, 1), 1) >= self._place(number)[1]

    def read(self, tree: PyTree, number: jax.Array) -> PyTree:
        """A span's steps, in the order of running."""
        start = self._place(number)[0]
        return jax.tree.map(
            lambda a: self._in_order(lax.dynamic_slice_in_dim(a, start, self.length, 1)), tree
        )

    def write(self, tree: PyTree, number: jax.Array, parts: PyTree) -> PyTree:
        """Puts in the span's own steps."""

        def write_leaf(whole: jax.Array, part: jax.Array) -> jax.Array:
            if jax.export.is_symbolic_dim(self.steps) or whole.shape[1] % self.length:
                part = jnp.where(self.is_new(number), part, self.read(whole, number))
            start = self._place(number)[0]
            return lax.dynamic_update_slice_in_dim(whole, self._in_order(part), start, 1)

        return jax.tree.map(write_leaf, tree, parts)

    def _in_order(self, span: jax.Array) -> jax.Array:
        return jnp.flip(span, 1) if self.reverse else span

    def run(
        self, number: jax.Array, flags: Flags, state: jax.Array, inputs: MatrixInputs
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """`run_chunks` on a span's inputs. `flags` are for all spans, and by head."""
        real, restart = jax.tree.map(self.is_new(number).__and__, self.read(flags, number))
        inputs = jax.tree.map(lambda x: jnp.where(real, x, 0), inputs)

        def to_chunks(span: jax.Array) -> jax.Array:
            shape = (span.shape[0], self.length // self.chunk, self.chunk, *span.shape[2:])
            return span.reshape(shape).transpose(1, 0, 3, 2, 4)

        def from_chunks(chunks: jax.Array) -> jax.Array:
            _, rows, heads, _, size = chunks.shape
            return chunks.transpose(1, 0, 3, 2, 4).reshape(rows, self.length, heads, size)

        state, outputs, overflowed = run_chunks(state, *jax.tree.map(to_chunks, (inputs, restart)))
        return state, from_chunks(outputs), from_chunks(overflowed)


def _loop(
    body: Callable[..., PyTree], carry: PyTree, spans: PyTree, like: PyTree, reverse: bool = False
) -> PyTree:
    return lax.scan(body, vary_like(carry, like), spans, reverse=reverse)


def _run_forward(
    spans: _Spans, operands: Operands, sequences: Sequences
) -> tuple[Results, jax.Array, jax.Array]:
    """Raw results, each span's first state, and the steps from the first that is not finite on.

    XLA drops the work for whichever of the first two is not used.
    """
    usable, is_sound = usable_steps(operands.inputs), finite_heads(operands.state)
    inputs, flags = spans.padded(
        (operands.inputs, Flags(sequences.real & usable, sequences.restart))
    )

    def run_span(carry: PyTree, number: jax.Array) -> PyTree:
        state, timed = carry
        new, *parts = spans.run(number, flags, state, spans.read(inputs, number).with_all_heads())
        return (new, spans.write(timed, number, parts)), state

    timed = [jnp.zeros_like(inputs.value), jnp.zeros_like(flags.real)]
    (state, timed), starts = _loop(run_span, (operands.state, timed), spans.numbers, operands)
    outputs, overflowed = spans.trimmed(timed)
    spoiled = sequences.onward((sequences.real & ~usable) | overflowed, ~is_sound)
    return Results(state, outputs), starts, spoiled


def forward(platform: str, options: Options, operands: Operands, flags: Flags) -> Results:
    """The results."""
    sequences = Sequences(flags, operands.inputs.value.shape[:2], options.reverse)
    spans = _Spans.covering(operands, options.reverse, platform)
    (state, outputs), _, spoiled = _run_forward(spans, operands, sequences)
    state = with_nan(sequences.at_the_end(spoiled), state)
    return Results(
        jnp.where(sequences.has_steps, state, operands.state),
        jnp.where(sequences.real, with_nan(spoiled, outputs), 0),
    )


def backward(
    platform: str, options: Options, operands: Operands, flags: Flags, cotangents: Results
) -> Operands:
    """The gradients of all operands."""
    heads, key_heads = operands.inputs.value.shape[2], operands.inputs.key.shape[2]
    sequences = Sequences(flags, operands.inputs.value.shape[:2], options.reverse)
    spans = _Spans.covering(operands, options.reverse, platform)
    (final, _), starts, spoiled = _run_forward(spans, operands, sequences)
    # A sequence that is spoiled anywhere is left out whole, since it may be huge before that.
    left_out = sequences.backward(spoiled, ~finite_heads(final))
    is_asked = sequences.finite_steps(heads, operands.inputs.query, cotangents.outputs)
    spoiled = left_out | sequences.backward(~is_asked, ~finite_heads(cotangents.state))
    inputs, d_outputs, kept, answered, lost = spans.padded(
        (
            operands.inputs,
            cotangents.outputs,
            Flags(sequences.real & ~left_out, sequences.restart),
            sequences.real & ~spoiled,
            sequences.real & spoiled,
        )
    )

    def run_span(carry: PyTree, span: tuple[jax.Array, jax.Array]) -> PyTree:
        (d_state, d_inputs), (number, start) = carry, span
        counts = spans.read(answered, number) & spans.is_new(number)
        x = spans.read(inputs, number).with_all_heads()
        x = x._replace(query=jnp.where(counts, x.query, 0))
        _, pull_back = jax.vjp(lambda *a: spans.run(number, kept, *a)[:2], only_finite(start), x)
        d_state, d_x = pull_back((d_state, jnp.where(counts, spans.read(d_outputs, number), 0)))
        d_x = jax.tree.map(lambda d: with_nan(spans.read(lost, number), d), d_x)
        d_x = d_x._replace(query=sum_heads(d_x.query, key_heads), key=sum_heads(d_x.key, key_heads))
        return (d_state, spans.write(d_inputs, number, d_x)), None

    d_final = jnp.where(sequences.at_the_end(spoiled), 0, cotangents.state)
    start = d_final, jax.tree.map(jnp.zeros_like, inputs)
    (d_state, d_inputs), _ = _loop(run_span, start, (spans.numbers, starts), operands, reverse=True)
    d_state = with_nan(sequences.at_the_start(spoiled), d_state)
    return Operands(
        jnp.where(sequences.has_steps, d_state, cotangents.state), spans.trimmed(d_inputs)
    )
