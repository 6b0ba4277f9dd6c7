"""Cells drawn from a grammar of operations, and their comparison with the plain scan."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn
from rnn_cases import TOLERANCES, assert_close

import jax_rnn


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))


@jax.custom_jvp
def steep(x):
    return jnp.tanh(x)


steep.defjvp(lambda primals, tangents: (steep(*primals), 1.5 * tangents[0]))


@jax.custom_vjp
def clipped_scale(x, gain):
    return x * gain


clipped_scale.defvjp(
    lambda x, gain: (x * gain, (x, gain)),
    lambda saved, g: (jnp.clip(g * saved[1], -0.1, 0.1), (g * saved[0]).sum()),
)


def _norm(x):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 0.5)


# Kinks stay, but no jumps: rounding would carry a unit across one, and change everything after.
UNARY = [
    *(jnp.tanh, nn.sigmoid, nn.relu, nn.silu, nn.gelu, nn.elu, nn.softplus, nn.hard_sigmoid),
    *(nn.leaky_relu, nn.log_sigmoid, nn.soft_sign, nn.mish, nn.softmax, nn.log_softmax, nn.celu),
    *(jnp.sin, jnp.cos, jnp.abs, jnp.negative, lax.stop_gradient, clip_gradient, steep, _norm),
    functools.partial(nn.gelu, approximate=False),
    jax.checkpoint(lambda x: x * nn.sigmoid(2 * x)),
    lambda x: jnp.exp(-(x**2)),
    lambda x: jnp.log(1 + x * x),
    lambda x: jnp.sqrt(1 + x * x) ** 0.7,
    lambda x: jnp.tanh(x) ** 3,
    lambda x: jnp.clip(x, -0.7, 0.9),
    lambda x: x - x.max(-1, keepdims=True) + x.min(-1, keepdims=True) / 2,
    lambda x: x[..., ::-1],
    lambda x: x.at[..., ::2].set(jnp.sin(x[..., ::2])).at[..., -1].add(x[..., 0]),
    lambda x: jnp.where((x > 50).any(-1, keepdims=True) | (x < 50).all(-1, keepdims=True), x, 0),
    lambda x: jnp.roll(x, 1, axis=-1),
    lambda x: jnp.pad(x[..., 1:], [(0, 0)] * (x.ndim - 1) + [(0, 1)], constant_values=0.5),
    lambda x: jnp.moveaxis(2 * jnp.moveaxis(x, -1, 0), 0, -1),
    lambda x: x + jnp.ones(x.shape) * 0.25,
    lambda x: (
        jnp.einsum("...i,...ij->...j", jnp.tanh(x), jnp.sin(x[..., None] + x[..., None, :] / 2))
        / x.shape[-1]
    ),
]
BINARY = [
    *(jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.minimum, jnp.logaddexp),
    lambda a, b: a / (1 + b * b),
    lambda a, b: jnp.where((a > b) & jnp.isfinite(a), a, b),
    lambda a, b: jnp.stack([a, b], -2).mean(-2),
    lambda a, b: jnp.stack([a, b], -1).max(-1),
    lambda a, b: jnp.stack([a, b, -a], -2).max(-2) + jnp.stack([a, b], -2).min(-2),
    lambda a, b: a * jnp.tanh(jnp.einsum("...i,...i->...", a, b))[..., None],
    lambda a, b: jnp.tanh(jnp.einsum("...i,...j->...ij", a, b)).mean(-1),
]


def _bits(x):
    """Integers that the state reaches. They hold for long stretches, so that no jump is near."""
    return (x > 50).astype(np.int32) + 3 * jnp.arange(x.shape[-1], dtype=np.int32) - 7


def _hashed(x):
    i = _bits(x) * np.int32(1103515245) + 12345
    i = (i ^ (i >> 7) | (i << 3)) // 5 % 11 - lax.population_count(i) + lax.clz(i & 1023)
    i = jnp.abs(i.astype(np.int8) * 29).astype(np.uint16) - jnp.sign(i).astype(np.uint16)
    return x * jnp.cos((i + i.max(-1, keepdims=True)).astype(np.float32))


def _picked(x):
    """`argmax` has a clear winner, and some of the indices are out of range."""
    winner = (jnp.tanh(x) + 3 * (jnp.arange(x.shape[-1]) == x.shape[-1] // 2)).argmax(-1)
    taken = jnp.take_along_axis(x, _bits(x) + winner[..., None], -1, fill_value=0.25)
    return (
        taken
        + x * nn.one_hot(winner, x.shape[-1])
        + jnp.take_along_axis(x, -_bits(x), -1, mode="clip")
    )


def _scattered(x):
    def of_one_row(x, i):
        return x.at[i // 2].add(jnp.sin(x) / 2).at[i[-1] % len(x)].set(x[0] / 2)

    return jnp.vectorize(of_one_row, signature="(n),(n)->(n)")(x, _bits(x))


def _rotated(x):
    z = (x + 1j * jnp.roll(x, 1, -1)) * jnp.exp(1j * x)
    return (z / (2 + z.conj() * z)).imag + abs(z + 9) - 9


UNARY += [
    *(_hashed, _picked, _scattered, _rotated),
    lambda x: jnp.cumsum(x, -1) / x.shape[-1] + lax.cummax(x, x.ndim - 1, reverse=True) / 2,
    lambda x: (
        x
        - lax.top_k(x, min(2, x.shape[-1]))[0].mean(-1, keepdims=True)
        * jnp.cos(x / 9).prod(-1, keepdims=True)
    ),
    lambda x: lax.fori_loop(0, 3, lambda i, y: jnp.sin(y + i * x / 4), x),
    lambda x: x.at[..., np.arange(x.shape[-1]) // 2].add(x[..., ::-1] / 2),
]
# These may run as the scan, where the carry's own path has them.
AWKWARD = [
    lambda x: x - x.mean(0),
    lambda x: jnp.sort(x, axis=-1),
    lambda x: lax.cumlogsumexp(x, x.ndim - 1) / 2,
    lambda x: jnp.take_along_axis(x, jnp.argsort(-x, axis=-1), axis=-1),
    lambda x: lax.fori_loop(0, 1100, lambda _, y: lax.neg(y), x),
    lambda x: lax.cond(x.sum() < 1e9, jnp.tanh, jnp.sin, x),
    lambda x: jnp.flip(x, 0),
    lambda x: jnp.tanh(x.reshape(-1)).reshape(x.shape),
]
# These have no finite derivative at zero.
SINGULAR = [
    lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True),
    lambda x: jnp.log(jnp.abs(x).sum(-1, keepdims=True)) / 4 + x,
    lambda x: x * jnp.sqrt((x * x).mean(-1, keepdims=True)),
]
# Their derivatives are nowhere finite, so they must stay out of the gradient while they are unused.
LOGGED = [
    lambda x: jnp.sqrt(x - lax.stop_gradient(x)),
    lambda x: jnp.linalg.norm(0 * x, axis=-1, keepdims=True) + x,
    lambda x: jnp.sort(jnp.sqrt(0 * x), axis=-1),
]
HIDDEN_RULES = [
    clip_gradient,
    jax.checkpoint(clip_gradient),
    lambda x: lax.cond(x.sum() < 1e9, clip_gradient, jnp.sin, x),
    lambda x: lax.fori_loop(0, 2, lambda _, y: clip_gradient(y), x),
]
TRAPS = ("unused", "rule on weight", "rule on inputs", "singular", "counters")


@dataclasses.dataclass
class Drawn:
    """`step(params, carry, x, key)`, arrays for it, and options of `unroll`."""

    step: object
    params: dict
    carry: tuple
    inputs: np.ndarray
    reset_carry: tuple | None
    options: dict
    has_log: bool = False  # Whether the last leaf of the carry and of the outputs go unused.
    integers: tuple | None = None  # A last part of the carry, which has no gradient.


class _Writer:
    """Draws the same step at each trace. Parameters are noted on the first."""

    def __init__(self, seed, params, batch, sizes):
        self.rng, self.params = np.random.default_rng(seed), params
        self.batch, self.sizes, self.count = batch, sizes, 0

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def weight(self, *shape, scale=0.5):
        self.count += 1
        drawn = np.float32(scale * self.rng.standard_normal(shape))
        return self.params.setdefault(f"w{self.count}", drawn)

    def project(self, x, width):
        """A product, in one of the ways that people spell it."""
        depth, style = x.shape[-1], self.rng.integers(9)
        scale = 0.8 * depth**-0.5
        if style == 0:
            return x @ jnp.transpose(self.weight(width, depth, scale=scale))
        if style == 1:
            one = functools.partial(jnp.dot, self.weight(width, depth, scale=scale))
            return functools.reduce(lambda f, _: jax.vmap(f), self.batch, one)(x)
        if style == 2 and depth % 2 == width % 2 == 0:
            blocks = self.weight(2, depth // 2, width // 2, scale=scale)
            heads = x.reshape(*self.batch, 2, -1)
            return jnp.einsum("...hi,hio->...ho", heads, blocks).reshape(*self.batch, width)
        if style == 3 and depth % 2 == width % 2 == 0:
            each = x.reshape(*self.batch, 2, -1) @ self.weight(depth // 2, width // 2, scale=scale)
            return each.swapaxes(-1, -2).reshape(*self.batch, width)
        if style == 7 and len(self.batch) == 1:
            kernel, stride = self.weight(3, 1, 2), self.pick([1, 2])
            layout, padding = ("NWC", "WIO", "NWC"), [(self.pick([1, 2]), 3)]
            x = lax.conv_general_dilated(x[..., None], kernel, [stride], padding, None, [2], layout)
            return self.project(x.reshape(*self.batch, -1), width)
        w = self.weight(depth, width, scale=scale)
        if style == 8:
            return x @ w + jnp.asarray(w)[_bits(x)[..., -1] % 5]
        if style == 4:
            return jnp.tanh(x @ w) @ w.T @ w / 2
        if style == 5:
            return x @ (w / jnp.sqrt(1 + (w * w).sum(0))) + self.weight(width)
        return x @ w

    def fit(self, x, width):
        if x.shape[-1] > width and self.rng.random() < 0.5:
            return x[..., x.shape[-1] - width :]
        return x if x.shape[-1] == width else self.project(x, width)

    def grow(self, pool):
        a, b, kind = self.pick(pool), self.pick(pool), self.rng.integers(8)
        width = a.shape[-1]
        if kind < 2:
            return self.pick(UNARY)(a)
        if kind < 4:
            return self.pick(BINARY)(a, self.fit(b, width))
        if kind == 4:
            return self.project(jnp.concatenate([a, b], -1), self.pick(self.sizes))
        if kind == 5:
            return self.project(a, width) + self.project(b, width)
        shape = self.pick([(), (width,), (1,), (*self.batch, width), (*self.batch, 1)])
        return self.pick([jnp.add, jnp.multiply])(a, self.weight(*shape))


def draw(seed, awkward=None):
    """`awkward` puts such an operation on the "inputs", the "outputs" or the "carry"."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    # Equal sizes would hide a batch axis that is guessed from its size.
    size = pick(2, 4, 6)
    sizes = pick([size], [size, 1, 2 * size], [3, 8, 17], [16, 34, 70])
    batch = pick((size,), (size,), (5,), (1,), (), (size, 2), (1, 3))
    batch = batch if batch or not awkward else (size,)
    steps, widths = pick(size, 7), [pick(*sizes) for _ in range(pick(1, 2, 3))]
    has_key, odd = rng.random() < 0.25, pick(*AWKWARD)

    def step(params, carry, x, key=None):
        writer = _Writer(seed, params, batch, sizes)
        x = odd(x) if awkward == "inputs" else x
        pool = [x, *carry]
        if has_key:
            noise = jax.random.normal(
                key, writer.pick([(), x.shape[-1:], carry[0].shape])[: len(batch) + 1]
            )
            pool.append(carry[0] + 0.1 * (noise if noise.shape != x.shape[-1:] else noise.sum()))
        for _ in range(writer.rng.integers(3, 10)):
            pool.append(writer.grow(pool[-4:] + pool[:2]))
        last = odd(pool[-1]) if awkward == "carry" else pool[-1]
        new = [jnp.tanh(writer.fit(last, widths[0]) + writer.fit(x, widths[0]) + carry[0] / 2)]
        for old in carry[1:]:
            fitted = writer.fit(writer.pick(pool), old.shape[-1])
            alike = [leaf for leaf in (*carry, *new) if leaf.shape == old.shape]
            new.append(writer.pick([jnp.tanh(fitted), jnp.tanh(fitted), writer.pick(alike)]))
        y = writer.grow([*new, writer.pick(pool)])
        return tuple(new), (odd(y) if awkward == "outputs" else y, new[0])

    def normal(*shape):
        return np.float32(rng.standard_normal(shape))

    carry, inputs = tuple(normal(*batch, w) for w in widths), normal(*batch, steps, pick(*sizes))
    params = {}
    jax.eval_shape(
        lambda: step(
            params, *jax.tree.map(jnp.asarray, (carry, inputs[..., 0, :])), jax.random.key(0)
        )
    )
    flags = {
        "seq_lengths": rng.integers(steps + 1, size=batch),
        "mask": rng.random((*batch, steps)) < 0.7,
        "resets": rng.random((*batch, steps)) < 0.3,
    }
    options = {name: value for name, value in flags.items() if rng.random() < 0.45}
    inputs[
        ~options.get("mask", np.True_)
        | (np.arange(steps) >= options.get("seq_lengths", np.full(batch, steps))[..., None])
    ] = np.nan
    if time_major := pick(False, True):
        inputs = np.moveaxis(inputs, len(batch), 0)
        options |= {n: np.moveaxis(options[n], -1, 0) for n in ("mask", "resets") if n in options}
    options |= {"time_major": time_major, "batch_ndim": len(batch), "reverse": pick(False, True)}
    options |= {
        "checkpoint_every": pick(None, None, None, 3),
        "padding_value": pick(None, None, 1.5),
    }
    options |= {"key": jax.random.key(seed)} if has_key else {}
    fresh = tuple(pick(None, normal(w), normal(*batch, w)) for w in widths)
    return Drawn(step, params, carry, inputs, pick(None, fresh), options)


def with_trap(drawn, trap, seed):
    """The same cell, with one of `TRAPS` around it."""
    rng = np.random.default_rng(seed)
    singular, logged, rule = (
        each[rng.integers(len(each))] for each in (SINGULAR, LOGGED, HIDDEN_RULES)
    )

    def unused(params, carry, x, *key):
        new, y = drawn.step(params, carry[:-1], x, *key)
        return (*new, carry[-1] + LOGGED[seed % 2](new[0])), (*y, logged(new[0]))

    def rule_on_weight(params, carry, x, *key):
        return drawn.step(params, carry, x * rule(params["gain"]), *key)

    def rule_on_inputs(params, carry, x, *key):
        x = clipped_scale(rule(x), params["gain"])
        new, y = drawn.step(params, carry, x, *key)
        return new, (*y, jnp.sort(x, axis=-1) + new[0][..., :1])

    def not_finite_at_zero(params, carry, x, *key):
        scaled = singular(jnp.concatenate([x, x / 2], -1) * params["gain"])[..., : x.shape[-1]]
        return drawn.step(params, carry, scaled, *key)

    def counters(params, carry, x, *key):
        """The untyped key runs ahead, and the count that the state reaches stays in the loop."""
        *floats, (source, count) = carry
        draw = jnp.vectorize(lambda k: jax.random.normal(k, (1,)), signature="(2)->(1)")
        new, y = drawn.step(params, tuple(floats), x + draw(source) / 4 + count % 3 / 4, *key)
        source = jnp.vectorize(lambda k: jax.random.split(k)[0], signature="(2)->(2)")(source)
        return (*new, (source, count + (new[0][..., :1] < 50).astype(count.dtype) * 100)), y

    steps = unused, rule_on_weight, rule_on_inputs, not_finite_at_zero, counters
    step = dict(zip(TRAPS, steps, strict=True))
    drawn_with = dataclasses.replace(
        drawn, step=step[trap], params=drawn.params | {"gain": np.float32(0.8)}
    )
    if trap not in ("unused", "counters"):
        return drawn_with
    fresh, batch = drawn.reset_carry and (*drawn.reset_carry, None), drawn.carry[0].shape[:-1]
    if trap == "counters":
        integers = (
            rng.integers(2**32, size=(*batch, 2), dtype=np.uint32),
            np.zeros((*batch, 1), np.int8),
        )
        return dataclasses.replace(drawn_with, reset_carry=fresh, integers=integers)
    carry = (*drawn.carry, drawn.carry[0])
    return dataclasses.replace(drawn_with, carry=carry, reset_carry=fresh, has_log=True)


def call(drawn, implementation, function=jax_rnn.unroll):
    """`unroll` as a function of the arrays that have gradients."""

    def run(params, carry, inputs, reset_carry):
        cell = functools.partial(drawn.step, params)
        options = {"reset_carry": reset_carry, "implementation": implementation, **drawn.options}
        results = function(
            cell, (*carry, drawn.integers) if drawn.integers else carry, inputs, **options
        )
        if drawn.integers and function is jax_rnn.unroll:
            (*floats, integers), outputs = results
            return (*floats, *((i % 97).astype(np.float32) for i in integers)), outputs
        is_cut = drawn.has_log and function is jax_rnn.unroll
        return tuple(part[:-1] for part in results) if is_cut else results

    return run


def arrays(drawn):
    return drawn.params, drawn.carry, drawn.inputs, drawn.reset_carry


def outcome(drawn, implementation):
    """A compiled function that gives the values of inference and training, and all gradients."""

    def run(*arguments):
        values, pull_back = jax.vjp(call(drawn, implementation), *arguments)
        rng = np.random.default_rng(0)
        cotangents = jax.tree.map(lambda a: np.float32(rng.standard_normal(a.shape)), values)
        inferred = values if implementation == "xla" else call(drawn, implementation)(*arguments)
        return (inferred, values), pull_back(cotangents)

    with jax.default_matmul_precision("highest"):
        compiled = jax.jit(run).lower(*arrays(drawn)).compile()
    return lambda: jax.device_get(compiled(*arrays(drawn)))


def assert_outcome(got, expected):
    for own, want, tolerance in zip(got, expected, TOLERANCES["float32"], strict=True):
        assert_close(own, want, tolerance)


def check(drawn, *implementations):
    expected = outcome(drawn, "xla")()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(expected))
    for implementation in implementations:
        assert_outcome(outcome(drawn, implementation)(), expected)
