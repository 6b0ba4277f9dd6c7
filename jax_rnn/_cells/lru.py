"""The linear recurrent unit of Orvieto et al. (2023), in real arithmetic."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._base.export_names import serializable, static_spec
from jax_rnn._base.rows import at_least_float32
from jax_rnn._base.types import Shape
from jax_rnn._cells.linear import linear
from jax_rnn._cells.protocol import Cell, all_zeros, register
from jax_rnn._checks.scalars import as_number, as_size
from jax_rnn._checks.trees import cast_floats
from jax_rnn._spec import Spec


@static_spec("jax_rnn.lru.LRUSpec")
@dataclasses.dataclass(frozen=True, kw_only=True)
class LRUSpec(Spec):
    """A stack of linear recurrent units: `s' = λ s + γ B x` and `y = Re(C s') + D x`.

    The state `s` and the diagonal `λ` are complex, and `y` has `hidden_size` features. It takes the
    arguments of `Spec`, and these.

    Attributes:
        state_size: The complex numbers in a cell's state. `hidden_size` by default.
        r_min: `init` draws `λ` evenly from a ring with this inner radius.
        r_max: The ring's outer radius. Radii near 1 remember longest.
        max_phase: `init` draws the angles of `λ` from 0 up to this.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_rnn
        >>> spec = jax_rnn.LRUSpec(3, 8, state_size=16, r_min=0.9, r_max=0.999)
        >>> params = jax_rnn.init(jax.random.key(0), spec)
        >>> (state,), outputs = jax_rnn.rnn(spec, params, jnp.ones((2, 5, 3)))
        >>> state.real.shape, outputs.shape
        ((2, 16), (2, 5, 8))
    """  # noqa: RUF002

    state_size: int | None = None
    r_min: float = 0.0
    r_max: float = 1.0
    max_phase: float = math.tau

    def _check_options(self) -> None:
        if self.state_size is not None:
            self._normalize(as_size, "state_size")
        self._normalize(as_number, "r_min", "r_max", "max_phase")
        if not 0 <= self.r_min <= self.r_max <= 1:
            raise ValueError(
                f"The radii must obey 0 <= `r_min` <= `r_max` <= 1, but are {self.r_min} and "
                f"{self.r_max}."
            )
        if self.max_phase <= 0:
            raise ValueError(f"`max_phase` must be above 0, but got {self.max_phase}.")


@serializable("jax_rnn.lru.LRUParams")
class LRUParams(NamedTuple):
    """One LRU cell's parameters, all real. N is the size of the state, and H that of the output.

    Attributes:
        nu_log: `|λ| = exp(-exp(nu_log))`, which stays below 1 whatever training does, `[N]`.
        theta_log: The logarithm of the angle of `λ`, `[N]`.
        gamma_log: The logarithm of the input's scale, `[N]`.
        b_real: The real part of the input matrix, `[N, in]`.
        b_imag: Its imaginary part.
        c_real: The real part of the output matrix, `[H, N]`.
        c_imag: Its imaginary part.
        d: The matrix from the input straight to the output, `[H, in]`.
    """

    nu_log: jax.Array
    theta_log: jax.Array
    gamma_log: jax.Array
    b_real: jax.Array
    b_imag: jax.Array
    c_real: jax.Array
    c_imag: jax.Array
    d: jax.Array


@serializable("jax_rnn.lru.LRUCarry")
class LRUCarry(NamedTuple):
    """An LRU cell's complex state.

    Attributes:
        real: Its real part, `[*batch, state_size]`.
        imag: Its imaginary part.
    """

    real: jax.Array
    imag: jax.Array


@register(LRUSpec)
class LRUCell(Cell[LRUSpec]):
    @property
    def _state_size(self) -> int:
        return self.spec.state_size or self.spec.hidden_size

    def init(self, key: jax.Array, input_size: int, dtype: np.dtype) -> LRUParams:
        spec, size, keys = self.spec, self._state_size, iter(jax.random.split(key, 7))
        wide = at_least_float32(dtype)

        def normal(rows: int, columns: int, variance: float) -> jax.Array:
            return jax.random.normal(next(keys), (rows, columns), wide) * variance**0.5

        # A radius of 0 or 1, or an angle of 0, would make a logarithm infinite.
        least = float(jnp.finfo(wide).eps)
        squared = jax.random.uniform(next(keys), (size,), wide, spec.r_min**2, spec.r_max**2)
        squared = jnp.clip(squared, least, 1 - least)
        angle = spec.max_phase * jax.random.uniform(next(keys), (size,), wide, least)
        params = LRUParams(
            nu_log=jnp.log(-0.5 * jnp.log(squared)),
            theta_log=jnp.log(angle),
            gamma_log=0.5 * jnp.log1p(-squared),
            b_real=normal(size, input_size, 0.5 / input_size),
            b_imag=normal(size, input_size, 0.5 / input_size),
            c_real=normal(spec.hidden_size, size, 1 / size),
            c_imag=normal(spec.hidden_size, size, 1 / size),
            d=normal(spec.hidden_size, input_size, 1 / input_size),
        )
        return cast_floats(params, dtype)

    @all_zeros
    def zero_carry(self, batch_shape: Shape, dtype: np.dtype) -> LRUCarry:
        return LRUCarry(*(jnp.zeros((*batch_shape, self._state_size), dtype) for _ in range(2)))

    def step(self, params: LRUParams, s: LRUCarry, x: jax.Array) -> tuple[LRUCarry, jax.Array]:
        radius, angle = jnp.exp(-jnp.exp(params.nu_log))[None], jnp.exp(params.theta_log)[None]
        lambda_real, lambda_imag = radius * jnp.cos(angle), radius * jnp.sin(angle)
        gamma = jnp.exp(params.gamma_log)[None]
        real = lambda_real * s.real - lambda_imag * s.imag + gamma * linear(params.b_real, x)
        imag = lambda_imag * s.real + lambda_real * s.imag + gamma * linear(params.b_imag, x)
        y = linear(params.c_real, real) - linear(params.c_imag, imag) + linear(params.d, x)
        return LRUCarry(real, imag), y
