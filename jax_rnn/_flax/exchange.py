"""Weights into and out of a module."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_rnn._api.layers import ParamsLike
from jax_rnn._base.types import PyTree
from jax_rnn._checks.arrays import as_float_dtype, is_float
from jax_rnn._checks.trees import cast_floats
from jax_rnn._flax.calls import Layered, noise_in_use
from jax_rnn._flax.stored import Layout, Stored, Weights
from jax_rnn._spec import Spec, check_spec
from jax_rnn._weights.flat import as_params

Option: TypeAlias = PyTree  # The value of any keyword of a module, or of `research.rnn`.


class Imported(NamedTuple):
    """The arguments of `from_params`, sorted into the constructor's options and the weights."""

    options: dict[str, Option]
    weights: Weights

    def stored(self, spec: Spec, layout: Layout, param_dtype: DTypeLike) -> Stored:
        """What the new module stores."""
        dtype, (params, norms, start) = as_float_dtype("param_dtype", param_dtype), self.weights
        cells = layout.write_params(spec, cast_floats(params, dtype))
        return {**cells, **layout.write_extras(spec, dtype, norms, start)}


def import_params(spec: Spec, params: ParamsLike, options: Mapping[str, Option]) -> Imported:
    """Checks the arguments of `from_params`."""
    check_spec(spec)
    tree, options = jax.tree.map(jnp.asarray, as_params(spec, params)), dict(options)
    norms, start = None, options.pop("reset_carry", None)
    if isinstance(options.get("layer_norm"), tuple | list):
        norms, options["layer_norm"] = options["layer_norm"], True
    if start is not None:
        options["learn_initial_carry"] = True
    dtype = jnp.result_type(*list(filter(is_float, jax.tree.leaves(tree))) or [jnp.float32])
    defaults = {"keep_order": spec.reverse, "param_dtype": dtype}
    return Imported(defaults | options, Weights(tree, norms, start))


def options_of(module_type: type, spec_type: type[Spec], spec: Spec) -> dict[str, Option]:
    """The keywords with which a module of one cell type equals `spec`."""
    if not isinstance(spec, spec_type):
        raise TypeError(
            f"{module_type.__name__}.from_params: `spec` must be of type {spec_type.__name__}, "
            f"got {type(spec).__name__}. Use the module of that cell type, or `Stack`."
        )
    names = [field.name for field in dataclasses.fields(spec)]
    return {
        name: getattr(spec, name) for name in names if name not in ("input_size", "hidden_size")
    }


def research_options(module: Layered, weights: Weights) -> dict[str, Option]:
    """The keywords of `research.rnn` that the module has in use."""
    options = {
        "layer_norm": weights.norms,
        "zoneout": module.zoneout if "zoneout" in noise_in_use(module, 0.0) else None,
        "input_dropout": module.input_dropout,
        "recurrent_dropout": module.recurrent_dropout,
        "reset_carry": weights.start,
    }
    return {name: value for name, value in options.items() if value}


def check_nothing_is_lost(options: Mapping[str, Option]) -> None:
    """Raises if the module evaluates to something else than its spec and parameters do."""
    names = {"layer_norm": "layer_norm", "zoneout": "zoneout", "reset_carry": "learn_initial_carry"}
    if lost := [f"`{names[name]}`" for name in names if name in options]:
        raise ValueError(
            f"The module uses {' and '.join(lost)}, which `(spec, params)` cannot hold, so they "
            "would compute something else. Call its `to_research`, which gives the rest too, as "
            "keywords for `jax_rnn.research.rnn` or `from_params`."
        )
