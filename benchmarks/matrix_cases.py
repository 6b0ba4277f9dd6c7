"""Inputs for `matrix_scan`, and the `lax.scan` that one would write in its place."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

import jax_rnn
from benchmarks import timing

Arrays: TypeAlias = dict[str, Any]  # By their names in `matrix_scan`.
Apply: TypeAlias = Callable[[Arrays], jax.Array]


class Case(NamedTuple):
    """A shape, and a kind of recurrence."""

    rows: int
    steps: int
    heads: int
    width: int
    has_beta: bool = True
    decays_each_key: bool = False

    def __str__(self) -> str:
        rule = "delta" if self.has_beta else "linear"
        decay = "key" if self.decays_each_key else "head"
        return f"{self.rows}, {self.steps}, {self.heads}, {self.width}, {rule}, by {decay}"

    def draw(self) -> Arrays:
        """Unit keys, and decays that remember some tens of steps."""
        rng, shape = np.random.default_rng(0), self[:4]
        query, key, value = rng.standard_normal((3, *shape), np.float32)
        arrays = {
            "query": query / self.width**0.5,
            "key": key / np.linalg.norm(key, axis=-1, keepdims=True),
            "value": value,
            "log_decay": -0.05 * rng.random(shape[: 4 if self.decays_each_key else 3], np.float32),
        }
        return arrays | ({"beta": rng.random(shape[:3], np.float32)} if self.has_beta else {})


def of_every_kind(*shape: int) -> list[Case]:
    """With and without `beta`, and with both kinds of decay."""
    return [
        Case._make([*shape, beta, by_key]) for beta in (True, False) for by_key in (False, True)
    ]


def ours(implementation: Any) -> Apply:
    """The public call."""
    return lambda arrays: jax_rnn.matrix_scan(**arrays, implementation=implementation)[1]


def own_scan(arrays: Arrays) -> jax.Array:
    """The step in a scan. On a CPU `einsum` is no slower than multiplying and summing."""

    def read(state: jax.Array, vector: jax.Array) -> jax.Array:
        return jnp.einsum("rhkv,rhk->rhv", state, vector)

    def step(state: jax.Array, x: Arrays) -> tuple[jax.Array, jax.Array]:
        state, written = jnp.exp(x["log_decay"]).reshape(rows, heads, -1, 1) * state, x["value"]
        if "beta" in x:
            written = x["beta"][..., None] * (written - read(state, x["key"]))
        state += x["key"][..., None] * written[..., None, :]
        return state, read(state, x["query"])

    rows, _, heads, width = arrays["value"].shape
    start = jnp.zeros((rows, heads, arrays["key"].shape[-1], width))
    timed = jax.tree.map(lambda array: array.swapaxes(0, 1), arrays)
    return jax.lax.scan(step, start, timed)[1].swapaxes(0, 1)


def torch_runner(
    function: Callable[..., Any], arrays: Arrays, *, gradient: bool, **placement: Any
) -> timing.Run:
    """Calls a PyTorch function on the arrays by name, for its outputs or a gradient."""
    import torch

    tensors = {name: torch.tensor(array).to(**placement) for name, array in arrays.items()}
    for tensor in tensors.values():
        tensor.requires_grad_(gradient)

    def run() -> Any:
        result = function(**tensors)
        if gradient:
            found = torch.autograd.grad(result.float().square().sum(), list(tensors.values()))
            result = dict(zip(tensors, found, strict=True))
        if tensors["value"].is_cuda:
            torch.cuda.synchronize()
        return result

    return run


def difference(result: Any, reference: Any) -> float:
    """The largest in any array of either framework, as a share of its largest. NaN is infinite."""

    def share(got: Any, expected: Any) -> float:
        got = got.float().cpu().numpy() if hasattr(got, "detach") else np.asarray(got)
        error = abs(got - np.asarray(expected)).max() / abs(np.asarray(expected)).max()
        return float(np.nan_to_num(error, nan=np.inf))

    return max(jax.tree.leaves(jax.tree.map(share, result, reference)))
