"""Rotary position embedding (arXiv 2104.09864): pair m of n channels turns by position · θ^(−2m/n)."""

from typing import NamedTuple

import numpy as np


class Scaling(NamedTuple):
    """Llama 3's (arXiv 2407.21783): pairs that turned little in the original context turn `factor` times slower."""

    factor: float
    original_len: int
    low_turns: float
    high_turns: float


def frequencies(channels: int, theta: float, scaling: Scaling | None = None) -> tuple[float, ...]:
    """Returns the radians by which each pair turns from one position to the next."""
    rates = theta ** (-np.arange(0, channels, 2) / max(channels, 1))
    if scaling:
        turns = rates * scaling.original_len / (2 * np.pi)
        rates *= np.interp(turns, [scaling.low_turns, scaling.high_turns], [1 / scaling.factor, 1])
    return tuple(rates.tolist())
