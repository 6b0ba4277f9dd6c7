"""The linear recurrent unit of Orvieto et al. (2023), in real arithmetic."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._base.export_names import serializable, static_spec
from jax_rnn._base.types import PyTree, Shape, StepFn
from jax_rnn._cells.protocol import Linear, SplitCell, all_zeros, register
from jax_rnn._checks.scalars import as_number, as_size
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
class LRUCell(SplitCell[LRUSpec]):
    @property
    def _state_size(self) -> int:
        return self.spec.state_size or self.spec.hidden_size

    def draw(self, key: jax.Array, input_size: int, dtype: np.dtype) -> LRUParams:
        spec, size, keys = self.spec, self._state_size, iter(jax.random.split(key, 7))

        def normal(rows: int, columns: int, variance: float) -> jax.Array:
            return jax.random.normal(next(keys), (rows, columns), dtype) * variance**0.5

        # A radius of 0 or 1, or an angle of 0, would make a logarithm infinite.
        least = float(jnp.finfo(dtype).eps)
        squared = jax.random.uniform(next(keys), (size,), dtype, spec.r_min**2, spec.r_max**2)
        squared = jnp.clip(squared, least, 1 - least)
        angle = spec.max_phase * jax.random.uniform(next(keys), (size,), dtype, least)
        return LRUParams(
            nu_log=jnp.log(-0.5 * jnp.log(squared)),
            theta_log=jnp.log(angle),
            gamma_log=0.5 * jnp.log1p(-squared),
            b_real=normal(size, input_size, 0.5 / input_size),
            b_imag=normal(size, input_size, 0.5 / input_size),
            c_real=normal(spec.hidden_size, size, 1 / size),
            c_imag=normal(spec.hidden_size, size, 1 / size),
            d=normal(spec.hidden_size, input_size, 1 / input_size),
        )

    @all_zeros
    def zero_carry(self, batch_shape: Shape, dtype: np.dtype) -> LRUCarry:
        return LRUCarry(*(jnp.zeros((*batch_shape, self._state_size), dtype) for _ in range(2)))

    def input_map(self, params: LRUParams, linear: Linear) -> Callable[[PyTree], PyTree]:
        maps = [linear(matrix, None) for matrix in (params.b_real, params.b_imag, params.d)]
        return lambda x: [each(x) for each in maps]

    def recurrence(self, params: LRUParams, linear: Linear) -> StepFn:
        radius, angle = jnp.exp(-jnp.exp(params.nu_log))[None], jnp.exp(params.theta_log)[None]
        cos, sin = radius * jnp.cos(angle), radius * jnp.sin(angle)
        gamma = jnp.exp(params.gamma_log)[None]
        c_real, c_imag = linear(params.c_real, None), linear(params.c_imag, None)

        def recur(s: LRUCarry, from_x: list[jax.Array]) -> tuple[LRUCarry, jax.Array]:
            bx_real, bx_imag, dx = from_x
            real = cos * s.real - sin * s.imag + gamma * bx_real
            imag = sin * s.real + cos * s.imag + gamma * bx_imag
            return LRUCarry(real, imag), c_real(real) - c_imag(imag) + dx

        return recur
