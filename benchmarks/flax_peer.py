"""A case as Flax's own cells under `linen.RNN`, with our weights."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import linen

from benchmarks.cases import Case


def cell_types(case: Case) -> list[Any]:
    """Flax's cells for this case."""
    lstms = [linen.OptimizedLSTMCell, linen.LSTMCell]
    return (
        lstms
        if case.cell == "LSTM"
        else [linen.GRUCell if case.cell == "GRU" else linen.SimpleCell]
    )


def cell_params(case: Case, cell: Any) -> dict[str, Any]:
    """One of our cells' parameters, as Flax names them."""
    gates = {"LSTM": "ifgo", "GRU": "rzn", "Elman": [""]}[case.cell]
    blocks = (
        jnp.split(array, len(gates)) for array in (cell.w_ih, cell.w_hh, cell.b_ih, cell.b_hh)
    )
    params = {}
    for gate, w_ih, w_hh, b_ih, b_hh in zip(gates, *blocks, strict=True):
        from_x, from_h = {"kernel": w_ih.T}, {"kernel": w_hh.T}
        if gate == "n":
            from_x["bias"], from_h["bias"] = b_ih, b_hh
        else:
            (from_h if case.cell == "LSTM" else from_x)["bias"] = b_ih + b_hh
        params.update({f"i{gate}": from_x, f"h{gate}": from_h})
    return params


def stack_params(case: Case, params: Any) -> list[Any]:
    """The variables that `stack` takes."""
    return [{"params": {"cell": cell_params(case, cell)}} for cell in params]


def stack(case: Case, cell_type: Any, *, time_major: bool) -> Callable[[Any, Any], Any]:
    """Returns `apply(variables, inputs) -> outputs`."""
    layer = linen.RNN(cell_type(case.hidden_size), time_major=time_major, keep_order=True)
    directions = case.spec.num_directions

    def apply(variables: Any, x: Any) -> Any:
        for first in range(0, len(variables), directions):
            halves: list[Any] = [
                layer.apply(variables[first + way], x, reverse=way == 1)
                for way in range(directions)
            ]
            x = jnp.concatenate(halves, axis=-1)
        return x

    return apply
