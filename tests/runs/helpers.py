import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import oxjax
from oxjax.reporting.records import Reporter
from tests.helpers import ROOT, TINY, tiny

SMALLEST = {"model.pattern": "gqa", "model.num_layers": 1, "optim.name": "adamw", "data.paths": "random"}
SMALLEST |= {"train.max_steps": 20}
FLAGS = [str(TINY), *(f"--config.{name}={value}" for name, value in SMALLEST.items())]
PROGRAM = {"OXJAX": str(Path(sys.executable).with_name("oxjax"))}
AWKWARD = 'It\'s "a" $HOME; `b` \\ & *\n'
ODD_NAME = 'It\'s "a" $HOME; `b` & * %41?#|é'


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def train(workdir, overrides=None, **settings):
    return oxjax.train(tiny(SMALLEST | {"workdir": workdir} | (overrides or {})), **settings)


def at_step(monkeypatch, step, action):
    """Calls `action` in the loop, once, as that step ends."""
    original, waiting = Reporter.progress, [step]

    def progress(self, record, *rest):
        original(self, record, *rest)
        if record["step"] in waiting:
            waiting.clear()
            action()

    monkeypatch.setattr(Reporter, "progress", progress)


@contextlib.contextmanager
def running(*command, env=None):
    """A process whose JSON lines are read as they come."""
    arguments = [*map(str, command), "--headless"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(arguments, cwd=ROOT, env=os.environ | (env or {}), **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def reach(process, step):
    if not any(json.loads(line)["step"] >= step for line in process.stdout):
        raise AssertionError(process.stderr.read())
