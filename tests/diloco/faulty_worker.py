"""The command line, with a fault: python -m tests.diloco.faulty_worker FAULT train ..."""

import os
import signal
import sys

import numpy as np

from oxjax.diloco import protocol
from oxjax.main import main


def garbage():
    """Its first delta is not a number, and its second is a thousand times too large."""
    honest, factors = protocol.delta, iter([np.nan, 1000])

    def delta(start, end, dtype):
        factor = next(factors, 1)
        return {name: (x * factor).astype(dtype) for name, x in honest(start, end, "float32").items()}

    protocol.delta = delta


def killed():
    """As the leader, between sending the weights of round 3 and publishing them, as after a lost race."""
    honest = protocol.Leader._publish

    def publish(self, new, names, follows):
        if new.number == 3:
            self._blobs.send(names)
            os.kill(os.getpid(), signal.SIGKILL)
        honest(self, new, names, follows)

    protocol.Leader._publish = publish


if __name__ == "__main__":
    {"garbage": garbage, "killed": killed, "none": lambda: None}[sys.argv.pop(1)]()
    sys.exit(main())
