"""The outer optimiser: SGD with Nesterov momentum, on the mean of the workers' deltas.

Δ = mean(θ − θₖ);    B ← μ B + Δ;    θ ← θ − η (Δ + μ B)
"""

import math
import statistics
from collections.abc import Iterable, Mapping

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np

from oxjax.config.diloco import DiLoCoConfig

Arrays = dict[str, np.ndarray]


def delta(start: Arrays, end: Arrays, dtype: str) -> Arrays:
    return {name: np.asarray(start[name] - end[name]).astype(dtype) for name in start}


def norm(arrays: Arrays) -> float:
    """In float64, where the square of any float32 is finite."""
    return math.sqrt(sum(np.square(x.astype(np.float64)).sum() for x in arrays.values()))


def largest_norm(norms: Iterable[float], factor: float) -> float:
    """By the lower median, or one of two could never be an outlier. A worker that did nothing sets no standard."""
    return factor * statistics.median_low([x for x in norms if x > 0] or [0])


def mean(deltas: Iterable[Arrays]) -> Arrays:
    """Holds one delta at a time."""
    total: Arrays = {}
    count = 0
    for one in deltas:
        total, count = {name: total.get(name, 0) + x.astype(np.float32) for name, x in one.items()}, count + 1
    return {name: x / count for name, x in total.items()}


def outer_step(
    cfg: DiLoCoConfig, weights: Arrays, momentum: Mapping[str, np.ndarray], delta: Arrays
) -> tuple[Arrays, Arrays]:
    """The new θ and B. An empty momentum is zero."""
    mu = cfg.outer_momentum
    momentum = {name: mu * momentum.get(name, 0) + d for name, d in delta.items()}
    direction = {name: d + mu * momentum[name] for name, d in delta.items()} if cfg.outer_nesterov else momentum
    return {name: w - cfg.outer_lr * direction[name] for name, w in weights.items()}, momentum
