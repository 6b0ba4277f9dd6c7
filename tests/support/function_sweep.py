"""Every function of `jax.lax`, `jax.numpy` and `jax.nn` that fits into a cell, held to the scan.

The grammar of `cell_fuzz` holds what the compiler was built for. This holds what it was not.
"""

import collections
import contextlib
import functools
import inspect
import itertools
import warnings
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn
from rnn_cases import TOLERANCES, assert_close

import jax_rnn
from jax_rnn._compiler.front import equations
from jax_rnn._engine import rows_apart

SIZE, STEPS = 10, 3  # Rows and units are as many, so an axis cannot be told by its size.
MODULES = {"lax": lax, "jnp": jnp, "nn": nn, "linalg": jnp.linalg, "fft": jnp.fft}
# These need a named axis, or touch files, global settings or memory that was never written.
LEFT_OUT = """pbroadcast pmax pmin psum empty empty_like fromfile load save savez set_printoptions
printoptions rng_uniform"""
# Offsets and scales of the arguments. The first on which the scan is finite and stable is used.
DOMAINS = [(0.0, 2.5), (0.0, 0.9), (0.5, 0.4), (2.0, 0.8), (0.0, 0.2)]


def _whole(a):
    return (4 * a).astype(jnp.int32)


def _first_column(a):
    return _whole(a)[..., :1] % SIZE


def _window(a, size):
    return (1,) * (a.ndim - 1) + (size,)


def _last(a, size):
    return (*a.shape[:-1], size)


def _positive_definite(a):
    return a[..., :3, None] * a[..., None, :3] / 10 + np.eye(3, dtype=np.float32)


_SCATTERED = lax.ScatterDimensionNumbers((), (0,), (0,))
_PLACES = (
    "np.array([[1], [4]])",
    "np.array([[12], [-1]])",
    "_whole(b)[:1, None] + np.array([[0], [1]])",
)

# Ways to call a function on two arrays of floats. It gets the first that fits from each line.
CALLS = [
    [
        "f(a)",
        "f(a, b)",
        "f(a, b, a * b)",
        "f(a > 0, a, b)",
        "f([a, b])",
        "f(_positive_definite(a))",
    ],
    ["f(a, axis=-1)", "f(a, b, axis=-1)", "f([a, b], axis=-1)", "f(a, axis=a.ndim - 1)"],
    ["f(a, 2, axis=-1)", "f(a, 2)", "f(a, (a.ndim - 1,))", "f(a, _last(a, -1))", "f(a, 1, 3)"],
    ["f(a > 0)", "f(a > 0, b > 0)", "f(a > 0, (a.ndim - 1,))", "f(_whole(a), (a.ndim - 1,))"],
    ["f(_whole(a))", "f(_whole(a), _whole(b) % 3 + 1)", "f(_whole(a), 5)", "f(lax.complex(a, b))"],
]
# For those whose arguments cannot be guessed, and for parameters that change what a name means.
SPECIAL_CALLS = {
    "jnp.apply_along_axis": ["f(jnp.sin, -1, a)"],
    "jnp.apply_over_axes": ["f(jnp.sum, a, [a.ndim - 1])"],
    "jnp.array_split": ["f(a, 3, -1)"],
    "jnp.astype": ["f(a, bool)", "f(a, jnp.float16)", "f(4 * a, jnp.int8)"],
    "jnp.broadcast_to": ["f(a[..., None], (*a.shape, 2))"],
    "jnp.choose": ["f(_whole(a) % 2, [a, b], mode='clip')"],
    **{f"jnp.{name}": ["f(a > 0, size=3)"] for name in ("argwhere", "flatnonzero", "nonzero")},
    **{
        f"jnp.unique{kind}": ["f(_whole(a), size=3)"]
        for kind in ("", "_all", "_counts", "_inverse", "_values")
    },
    **{
        f"jnp.{name}1d": ["f(_whole(a), _whole(b), size=3)"]
        for name in ("intersect", "setdiff", "setxor", "union")
    },
    **{name: ["f(a[..., :3], b[..., :3])"] for name in ("jnp.cross", "linalg.cross")},
    "jnp.bincount": ["f(_whole(a) % 3, b, length=3)"],
    "jnp.compress": ["f(b > 0, a, -1, size=3)"],
    "jnp.dsplit": ["f(a.reshape(-1, 5, 2), 2)"],
    "jnp.extract": ["f(b > 0, a, size=3)"],
    "jnp.frompyfunc": ["f(jnp.add, 2, 1).accumulate(a, -1)"],
    "jnp.polyfit": ["f(a, b, 1)"],
    "jnp.ravel_multi_index": ["f((_whole(a), _whole(b)), (3, 3), 'clip')"],
    "jnp.swapaxes": ["f(a, 0, -1)", "f(a.reshape(_last(a, 2) + (5,)), -1, -2)"],
    "jnp.unpackbits": ["f(_whole(abs(a)).astype(jnp.uint8), -1)"],
    "linalg.tensorinv": ["f(_positive_definite(a), 1)"],
    "linalg.tensorsolve": ["f(_positive_definite(a), b[..., :3])"],
    **{f"lax.arg{kind}": ["f(a, a.ndim - 1, jnp.int32)"] for kind in ("max", "min")},
    **{
        f"lax.scatter{kind}": [f"f(a, {at}, b[:2], _SCATTERED)" for at in _PLACES]
        for kind in ("", "_add", "_max", "_min", "_sub")
    },
    "lax.scatter_mul": ["f(a, np.array([[1], [4]]), b[:2], _SCATTERED, unique_indices=True)"],
    "lax.scatter_apply": ["f(a, np.array([[1], [4]]), jnp.sin, _SCATTERED, update_shape=(2,))"],
    "lax.gather": [
        f"f(a, {at}, lax.GatherDimensionNumbers((1,), (), (0,)), (2,), mode='clip')"
        for at in _PLACES
    ],
    "lax.conv_general_dilated_local": [
        "f(a.reshape(-1, 1, SIZE), np.ones((1, 2, 9), 'f'), (1,), 'VALID', (2,))"
    ],
    "lax.conv_with_general_padding": [
        "f(a.reshape(-1, 1, SIZE), np.ones((1, 1, 2), 'f'), (1,), [(1, 0)], None, None)"
    ],
    "lax.fft": ["f(a, 'RFFT', (SIZE,))"],
    "lax.full": ["f((3,), a.sum())"],
    "lax.index_take": ["f(a, np.array([[1, 3]]), (a.ndim - 1,))"],
    "lax.ragged_dot": ["f(a, jnp.stack([b, -b]), np.int32([4, 6]))"],
    "lax.tile": ["f(a, _window(a, 2))"],
    "jnp.dot": ["f(a, b.T, precision='highest')", "f(a, b.T, precision='F32_F32_F32')"],
    "jnp.einsum": ["f('...i,...i->...', a > 0, b > 0)", "f('...i,...j->...ji', a, b)"],
    "jnp.fill_diagonal": ["f(a[..., None] * b[..., None, :], 1.0, inplace=False)"],
    "jnp.full": ["f(a.shape, a)"],
    "jnp.insert": ["f(a, 2, 0.5, -1)"],
    "jnp.moveaxis": ["f(a[..., None], -1, 0)"],
    "jnp.pad": [f"f(a, [(0, 0)] * (a.ndim - 1) + [(2, 1)], {m!r})" for m in ("edge", "wrap")],
    "jnp.piecewise": ["f(a, [a > 0], [jnp.sin, jnp.cos])"],
    "jnp.place": ["f(a, a > 0, b, inplace=False)"],
    "jnp.put": ["f(a, np.array([1, 2]), b[..., :2], inplace=False)"],
    "jnp.put_along_axis": ["f(a, _first_column(b), b[..., :1], -1, inplace=False)"],
    "jnp.select": ["f([a > 0, b > 0], [a, b])"],
    "jnp.take": [
        f"f(a, np.array([1, -1, 12]), -1, mode={m!r}, fill_value=1)"
        for m in ("fill", "clip", "wrap")
    ],
    "jnp.take_along_axis": ["f(a, _first_column(b), -1)"],
    "jnp.vectorize": ["f(jnp.dot, signature='(n),(n)->()')(a, b)"],
    "jnp.asarray": [
        *(
            f"f(a).at[..., 1:4].{op}(b[..., :3])"
            for op in ["set", "add", "subtract", "multiply", "divide", "min", "max"]
        ),
        *(
            f"f(a).at[..., np.array({at})].{op}(b[..., :2])"
            for at in ([1, 1], [3, 12], [-1, 0])
            for op in ("add", "max")
        ),
        "f(a).at[..., :3].apply(jnp.sin)",
        "f(a).at[..., :3].power(2)",
        "f(a > 0).at[..., :3].max(b[..., :3] > 0)",
        "f(a).at[..., np.array([2, 12])].get(mode='fill', fill_value=2)",
    ],
    "lax.associative_scan": ["f(jnp.add, a, axis=a.ndim - 1)"],
    "lax.bitcast_convert_type": ["f(a, jnp.int32) >> 23"],
    "lax.broadcast_in_dim": ["f(a, (2, *a.shape), range(1, a.ndim + 1))[1]"],
    "lax.clamp": ["f(-0.5, a, 0.5)", "f(b, a, -b)"],
    "lax.composite": ["f(jnp.sin, 'my.sin')(a)"],
    "lax.concatenate": ["f([a, b], a.ndim - 1)"],
    "lax.cond": ["f(b.sum() > 0, jnp.sin, jnp.cos, a)"],
    "lax.conv": ["f(a.reshape(-1, 1, SIZE), np.ones((2, 1, 3), 'f'), (1,), 'SAME')"],
    "lax.conv_general_dilated": ["f(a.reshape(-1, 2, 5), b.reshape(-1, 2, 5), (2,), 'SAME')"],
    "lax.conv_general_dilated_patches": ["f(a.reshape(-1, 1, SIZE), (2,), (1,), 'VALID')"],
    "lax.conv_transpose": ["f(a.reshape(-1, SIZE, 1), np.ones((3, 1, 2), 'f'), (2,), 'SAME')"],
    "lax.convert_element_type": ["f(a, bool)", "f(f(a, jnp.int32), jnp.float32)"],
    "lax.custom_linear_solve": ["f(lambda v: 2 * v, a, lambda _, v: v / 2, symmetric=True)"],
    "lax.custom_root": ["f(lambda v: v - a, b, lambda *_: a, lambda _, v: v)"],
    "lax.dot_general": [
        f"f({x}, (((a.ndim - 1,), (0,)), ((), ())), preferred_element_type={to})"
        for x, to in [
            ("a > 0, np.tri(SIZE) > 0", None),
            ("a > 0, np.tri(SIZE) > 0", "jnp.float32"),
            ("_whole(a), np.tri(SIZE, dtype='i')", "jnp.float32"),
        ]
    ],
    "lax.dynamic_index_in_dim": ["f(a, 12, a.ndim - 1)", "f(a, _whole(b).sum(), a.ndim - 1)"],
    "lax.dynamic_slice": ["f(a, [1] * a.ndim, _last(a, 3))"],
    "lax.dynamic_slice_in_dim": ["f(a, 8, 4, a.ndim - 1)", "f(a, -3, 2, a.ndim - 1)"],
    "lax.dynamic_update_index_in_dim": ["f(a, b[..., 0], 3, a.ndim - 1)"],
    "lax.dynamic_update_slice": ["f(a, b[..., :3], [1] * a.ndim)"],
    "lax.dynamic_update_slice_in_dim": ["f(a, b[..., :4], 8, a.ndim - 1)"],
    "lax.fori_loop": ["f(0, 2, lambda _, v: jnp.sin(v), a)"],
    "lax.integer_pow": ["f(a, 0)", "f(3 + a, -3)"],
    "lax.map": ["f(jnp.sin, a)", "f(jnp.sin, a.T).T"],
    "lax.mul": ["f(a, jnp.ones_like(a), out_dtype=jnp.float16)"],
    "lax.pad": [f"f(a, 0.5, [(0, 0, 0)] * (a.ndim - 1) + [{p}])" for p in ((1, 2, 1), (-2, 1, 0))]
    + ["f(a, 0.5, [(1, -1, 0)] * a.ndim)"],
    "lax.platform_dependent": [
        "f(a, cpu=jnp.sin, default=jnp.cos)",
        "f(a, tpu=jnp.sin, default=jnp.cos)",
    ],
    "lax.reduce": ["f(a, 1.0, lax.mul, (a.ndim - 1,))", "f(a, 0.5, lax.max, (a.ndim - 1,))"],
    "lax.reduce_precision": ["f(a, 3, 4)"],
    "lax.reduce_window": ["f(a, 0.0, lax.add, _window(a, 3), _window(a, 2), 'SAME')"],
    "lax.reshape": ["f(a, a.shape, range(a.ndim)[::-1])"],
    "lax.round": ["f(4 * a, lax.RoundingMethod.TO_NEAREST_EVEN)"],
    "lax.scan": [
        "f(lambda c, v: (c + v, c), a[0], b)[1]",
        "f(lambda c, v: (c * v, c), a.T[0], b.T)[1].T",
    ],
    "lax.select_n": ["f(_whole(a) % 3, a, b, -a)"],
    "lax.slice": ["f(a, [0] * a.ndim, a.shape, _window(a, 3))"],
    "lax.slice_in_dim": ["f(a, 1, 7, 2, a.ndim - 1)"],
    "lax.split": ["f(a, (3, 7), a.ndim - 1)"],
    "lax.squeeze": ["f(a[..., :1], (-1,))"],
    "lax.switch": ["f(_whole(b).sum() % 2, [jnp.sin, jnp.cos], a)"],
    "lax.transpose": ["f(a, range(a.ndim)[::-1])"],
    "lax.while_loop": ["f(lambda v: abs(v).max() > 0.1, lambda v: v / 2, a)"],
    "nn.dot_product_attention": ["f(*(v.reshape(-1, 5, 1, 2) for v in (a, b, a)))"],
    "nn.softmax": ["f(a, where=b > -1)"],
}


class Case(NamedTuple):
    name: str
    call: str
    is_mapped: bool  # Whether the function sees one row at a time.

    def __str__(self):
        return f"{self.name}: {self.call}{', under vmap' * self.is_mapped}"

    def apply(self, a, b):
        """The function's results, as one `[SIZE, SIZE]` array."""
        module, name = self.name.split(".")
        function = eval(f"lambda f, a, b: {self.call}", globals())
        function = functools.partial(function, getattr(MODULES[module], name))
        results = (jax.vmap(function) if self.is_mapped else function)(a, b)
        columns = jnp.concatenate([_as_columns(leaf) for leaf in jax.tree.leaves(results)], -1)
        mixer = np.random.default_rng(0).normal(size=(columns.shape[1], SIZE))
        return columns @ np.float32(mixer / len(mixer) ** 0.5)


def _as_columns(leaf):
    assert isinstance(leaf, jax.core.Tracer) and 0 < leaf.size <= SIZE**4
    leaf = (leaf.real + leaf.imag if jnp.iscomplexobj(leaf) else leaf).astype(jnp.float32)
    if leaf.shape[:1] == (SIZE,):
        return leaf.reshape(SIZE, -1)
    return jnp.broadcast_to(leaf.ravel(), (SIZE, leaf.size))


def names():
    """Those of all the functions."""
    with warnings.catch_warnings(action="ignore"):
        return [
            f"{prefix}.{name}"
            for prefix, module in MODULES.items()
            for name in dir(module)
            if not name.startswith("_") and name not in LEFT_OUT.split()
            if callable(function := getattr(module, name, None)) and not inspect.isclass(function)
        ]


def jaxpr_of(case):
    """None if the call does not fit the function."""
    square = jax.ShapeDtypeStruct((SIZE, SIZE), np.float32)
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        return jax.make_jaxpr(lambda a, b: case.apply(a, b))(square, square)


def cases_of(name, calls=CALLS, mappings=(False, True)):
    """Pairs of a case and its jaxpr."""
    lines = calls + [[call] for call in SPECIAL_CALLS.get(name, [])]
    for line, is_mapped in itertools.product(lines, mappings):
        traced = ((case := Case(name, call, is_mapped), jaxpr_of(case)) for call in line)
        yield from itertools.islice((pair for pair in traced if pair[1] is not None), 1)


def distinct_cases(names):
    """One case for each program, since many functions are aliases, and `vmap` often is too."""
    seen = set()
    for case, closed in itertools.chain.from_iterable(map(cases_of, names)):
        arguments = list(map(equations.Var, closed.in_avals))
        steps = equations.flatten(closed, arguments, keep_rules=True)[0]
        program = tuple((e.name, str(e.params), *(str(v.aval) for v in e.inputs)) for e in steps)
        if program not in seen:
            seen.add(program)
            yield case


def _cell(case, on_carry, weights, domain):
    def through(a, b):
        return jnp.tanh(case.apply(*(domain[0] + domain[1] * jnp.tanh(v) for v in (a, b))))

    w, u = weights

    def cell(h, x):
        if on_carry:
            h = through(h @ w + x + u[0], h @ u - x + w[0]) + h / 2
            return h, h
        h = jnp.tanh(h @ through(w, u) / 3 + through(x @ w + u[0], x @ u + w[0]))
        return h, through(h + u[0], h @ u + w[0])

    return cell


def _hand_written(cell, h, xs, seq_lengths):
    def step(h, timed):
        x, real = timed[0], (timed[1] < seq_lengths)[:, None]
        new, y = cell(h, jnp.where(real, x, 0))
        return jnp.where(real, new, h), jnp.where(real, y, 0)

    timed = xs.swapaxes(0, 1), np.arange(STEPS)
    h, ys = lax.scan(*((cell, h, timed[0]) if seq_lengths is None else (step, h, timed)))
    return h, ys.swapaxes(0, 1)


def check(case):
    """Holds the default and `"hoisted"` to the scan. Counts what the default was."""
    rng = np.random.default_rng(zlib.crc32(str(case).encode()))

    def draw():
        shapes = [(2, SIZE, SIZE), (SIZE, SIZE), (SIZE, STEPS, SIZE)]
        return tuple(np.float32(rng.normal(0, 0.4, shape)) for shape in shapes)

    arrays, tangents, cotangents = draw(), draw(), draw()[1:]
    try:
        jax.jit(case.apply).lower(*arrays[0])
    except OverflowError:  # JAX traces some calls that it cannot compile.
        return collections.Counter(["refused by JAX"])
    lengths = rng.integers(STEPS + 1, size=SIZE) if rng.random() < 0.5 else None

    def outcome(run, on_carry, modes):
        def all_modes(arrays, domain):
            def call(weights, h, xs):
                return run(_cell(case, on_carry, weights, domain), h, xs, seq_lengths=lengths)

            found = {"values": call(*arrays)}
            if "jvp" in modes:
                found["jvp"] = jax.jvp(call, arrays, tangents)[1]
            if "grad" in modes:
                values, pull_back = jax.vjp(call, *arrays)
                found["grad"] = values, pull_back(cotangents)
            return found

        return jax.jit(all_modes)

    outcomes, is_half = collections.Counter(), "f16[" in str(jaxpr_of(case))
    tolerances = TOLERANCES["float16" if is_half else "float32"]
    with warnings.catch_warnings(action="ignore"), jax.default_matmul_precision("highest"):
        _check_rows_apart(case, arrays[0])
        for on_carry in (True, False):
            modes, scan = _with_its_derivatives(
                functools.partial(outcome, _hand_written, on_carry), arrays
            )
            domain = _stable_domain(scan, arrays, tolerances[0], rng)
            if domain is None:
                outcomes["unstable"] += 1
                continue
            cell = _cell(case, on_carry, arrays[0], np.float32(domain))
            default = jax_rnn.explain_unroll(cell, *arrays[1:]).partition(":")[0]
            outcomes[default] += 1
            is_hoisted_too = default == "cpu" or (default == "xla" and _hoists(cell, *arrays[1:]))
            for name in [None, "hoisted"] if is_hoisted_too else [None]:
                run = outcome(
                    functools.partial(jax_rnn.unroll, implementation=name), on_carry, modes
                )
                try:
                    _compare(run(arrays, domain), scan(arrays, domain), tolerances)
                except Exception as error:
                    error.add_note(f"{case}, {on_carry=}, implementation={name}")
                    raise
    return outcomes


def _hoists(*arguments):
    try:
        return bool(jax_rnn.explain_unroll(*arguments, implementation="hoisted"))
    except ValueError as error:
        if "cannot run this call" not in str(error):
            raise
        return False


def _with_its_derivatives(outcome, arrays):
    """The modes in which JAX can differentiate the scan, and the scan in those."""
    for modes in (["jvp", "grad"], ["jvp"]):
        with contextlib.suppress(NotImplementedError, TypeError, ValueError):
            (scan := outcome(modes))(arrays, DOMAINS[0])
            return modes, scan
    return [], outcome([])


def _stable_domain(scan, arrays, tolerance, rng):
    """One on which rounding the arguments barely moves the scan, and if it can be, all is finite.

    Without one, the scan defines no result to that tolerance.
    """
    stable = []
    for domain in DOMAINS:
        expected = scan(arrays, domain)
        with contextlib.suppress(AssertionError):
            for _ in range(6):
                nudged = [a * np.float32(1 + rng.normal(0, 2**-23, a.shape)) for a in arrays]
                _compare(scan(tuple(nudged), domain), expected, (tolerance / 2, 2 * tolerance))
            if all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(expected)):
                return domain
            stable.append(domain)
    return next(iter(stable), None)


def _compare(got, expected, tolerances):
    """Wherever the scan's result is finite."""
    for mode, wanted in expected.items():
        for ours, theirs in zip(*map(jax.tree.leaves, (got[mode], wanted)), strict=True):
            finite = np.isfinite(theirs)
            pair = np.where(finite, ours, 0), np.where(finite, theirs, 0)
            assert_close(*pair, tolerances[mode != "values"])


def _check_rows_apart(case, pair):
    """If the rows are said to be apart, changing every other one leaves the rest alone."""
    jaxpr = jaxpr_of(case).jaxpr
    by_row = [False] * len(jaxpr.constvars) + [True, True]
    if rows_apart.examine(jaxpr, by_row, (SIZE,)).is_apart:
        run, changed = jax.jit(case.apply), pair.copy()
        changed[:, 1::2] = 3 - 5 * pair[::-1, 1::2]
        np.testing.assert_array_equal(run(*changed)[::2], run(*pair)[::2], err_msg=str(case))
