"""Time on the wall: how much a run has used, and how many steps fit in what is left."""

import time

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
