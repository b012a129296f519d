"""Token Superposition Training (arXiv 2605.06546): a phase of bags, a switch, and then ordinary training."""

import math
from typing import NamedTuple

import optax

from oxjax.checkpoint import Progress
from oxjax.config.schema import TSTConfig
from oxjax.training.state import TrainState


class Phase(NamedTuple):
    until: int
    bag_size: int


def phases(cfg: TSTConfig, progress: Progress) -> list[Phase]:
    """What is left of the run. One that has read single tokens never returns to bags, however far it is extended."""
    switch = round(cfg.phase_fraction * progress.total_steps)
    in_bags = cfg.bag_size > 1 and progress.step < switch and (progress.step == 0 or progress.bag_size > 1)
    bags = [Phase(switch, cfg.bag_size)] if in_bags else []
    return bags if in_bags and switch == progress.total_steps else [*bags, Phase(progress.total_steps, 1)]


def leave_bags(cfg: TSTConfig, state: TrainState, bag_size: int) -> TrainState:
    if cfg.alog_shift_at_switch:  # A position stood for a bag, and now for a token: keep the decay for each token.
        shifted = {name: w - math.log(bag_size) for name, w in state.params.items() if name.endswith(".A_log")}
        state = state._replace(params=state.params | shifted)
    if cfg.reset_opt_at_switch:
        state = state._replace(optimizer=optax.tree.zeros_like(state.optimizer))
    return state
