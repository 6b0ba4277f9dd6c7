"""Bahdanau, Luong and location-sensitive attention, and a wrapper that makes any cell attend."""

from jax_rnn.attention._alignments import hardmax, monotonic_alignments, safe_cumprod
from jax_rnn.attention._attend import attend
from jax_rnn.attention._memory import Memory, prepare
from jax_rnn.attention._params import (
    AttentionParams,
    AttentionWrapperParams,
    LocationSensitiveParams,
    init,
)
from jax_rnn.attention._spec import AttentionWrapper, Bahdanau, LocationSensitive, Luong, Monotonic
from jax_rnn.attention._state import AttentionWrapperState, zero_state
from jax_rnn.attention._wrap import wrap

__all__ = [
    "AttentionParams",
    "AttentionWrapper",
    "AttentionWrapperParams",
    "AttentionWrapperState",
    "Bahdanau",
    "LocationSensitive",
    "LocationSensitiveParams",
    "Luong",
    "Memory",
    "Monotonic",
    "attend",
    "hardmax",
    "init",
    "monotonic_alignments",
    "prepare",
    "safe_cumprod",
    "wrap",
    "zero_state",
]
