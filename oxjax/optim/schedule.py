"""Warm-up, stable, decay (arXiv 2405.18392): one factor for the peak rates of both optimisers."""

import math

from oxjax.config.schema import ScheduleConfig

SHAPES = {
    "1-sqrt": lambda p: 1 - math.sqrt(p),
    "linear": lambda p: 1 - p,
    "cosine": lambda p: (1 + math.cos(math.pi * p)) / 2,
}


def rate_factor(cfg: ScheduleConfig, step: int, total_steps: int) -> float:
    """`step` counts from 0. The train step takes the result as an input, so one compiled step fits any schedule."""
    if step < cfg.warmup_steps:
        return (step + 1) / cfg.warmup_steps
    decay_start = math.floor(cfg.stable_until * total_steps)
    if cfg.name == "constant" or step <= decay_start:
        return 1.0
    progress = (step - decay_start) / (total_steps - decay_start)
    return cfg.min_lr_ratio + (1 - cfg.min_lr_ratio) * SHAPES[cfg.decay_shape](progress)
