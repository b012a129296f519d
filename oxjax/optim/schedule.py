"""Warm-up, stable, decay (arXiv 2405.18392): one factor for the peak rates of both optimisers."""

import math

from oxjax.config.schema import ScheduleConfig

SHAPES = {
    "1-sqrt": lambda p: 1 - math.sqrt(p),
    "linear": lambda p: 1 - p,
    "cosine": lambda p: (1 + math.cos(math.pi * p)) / 2,
}


def decay_start(cfg: ScheduleConfig, total_steps: int) -> int:
    return total_steps if cfg.name == "constant" else math.floor(round(cfg.stable_until * total_steps, 6))


def warmup_steps(cfg: ScheduleConfig, total_steps: int) -> int:
    return cfg.warmup_steps if cfg.warmup_fraction is None else math.ceil(cfg.warmup_fraction * total_steps)


def phase_of(cfg: ScheduleConfig, step: int, total_steps: int) -> str:
    if step < warmup_steps(cfg, total_steps):
        return "warm-up"
    return "decay" if step >= decay_start(cfg, total_steps) else "stable"


def rate_factor(cfg: ScheduleConfig, step: int, total_steps: int) -> float:
    """`step` counts from 0. The train step takes the result as an input, so one compiled step fits any schedule."""
    warmup = warmup_steps(cfg, total_steps)
    if step < warmup:
        return (step + 1) / warmup
    start = decay_start(cfg, total_steps)
    if step <= start:
        return 1.0
    progress = (step - start) / (total_steps - start)
    return cfg.min_lr_ratio + (1 - cfg.min_lr_ratio) * SHAPES[cfg.decay_shape](progress)
