"""Token Superposition Training (arXiv 2605.06546): a phase of bags, a switch, and then ordinary training.

Time on the wall: how much a run has used, and how many steps fit in what is left.
"""

import math
import time
from typing import NamedTuple

import optax

from oxjax.config.schema import TSTConfig
from oxjax.model.params import Weight
from oxjax.storage.checkpoint import Progress
from oxjax.training.step import TrainState

UNKNOWN_LENGTH = 10**9  # Steps, for a run that only the clock ends, until its pace is known.


class Clock:
    def __init__(self) -> None:
        self._origin = time.monotonic()
        self._first: tuple[int, float] | None = None

    def carry_on_from(self, seconds: float) -> None:
        self._origin -= seconds

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._origin

    def last_step(self, step: int, budget: float, reserve: float) -> int | None:
        """That ends `reserve` steps' time before `budget` seconds, at the mean pace since the first call.

        The pace so includes validations and checkpoints, but not the start.
        """
        now = self.seconds
        first_step, then = self._first = self._first or (step, now)
        if step == first_step:
            return None if now < budget else step
        steps_left = (budget - now) * (step - first_step) / (now - then) - reserve
        return min(UNKNOWN_LENGTH, step + max(0, int(steps_left)))


class Phase(NamedTuple):
    until: int
    bag_size: int


def phases(cfg: TSTConfig, progress: Progress) -> list[Phase]:
    """What is left of the run. One that has read single tokens never returns to bags, however far it is extended."""
    switch = round(cfg.phase_fraction * progress.total_steps)
    in_bags = cfg.bag_size > 1 and progress.step < switch and (progress.step == 0 or progress.bag_size > 1)
    bags = [Phase(switch, cfg.bag_size)] if in_bags else []
    return bags if in_bags and switch == progress.total_steps else [*bags, Phase(progress.total_steps, 1)]


def leave_bags(cfg: TSTConfig, weights: dict[str, Weight], state: TrainState, bag_size: int) -> TrainState:
    if cfg.alog_shift_at_switch:  # A position stood for a bag, and now for a token: keep the decay for each token.
        shifted = {name: w - math.log(bag_size) for name, w in state.params.items() if weights[name].log_decay_rate}
        state = state._replace(params=state.params | shifted)
    if cfg.reset_opt_at_switch:
        state = state._replace(optimizer=optax.tree.zeros_like(state.optimizer))
    return state
