"""Calls in a second process that really raises, aborts and hangs."""

import contextlib
import functools
import os
import select
import subprocess
import sys
import time

import pytest

from oxjax.runtime.child import CannotStart, Child, Failure
from tests.helpers import ROOT

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and named pipes")


@pytest.fixture
def child():
    with contextlib.closing(Child({"COLOUR": "red"}, os.getpid)) as child:
        yield child


def test_one_process_serves_while_nothing_fails(child):
    pid = child.call(os.getpid, seconds=60)
    assert child.call(print, "not a reply", seconds=60) is None
    assert child.call(os.getenv, "COLOUR", seconds=60) == "red"
    assert child.call(os.getpid, seconds=60) == pid != os.getpid()


ABORT = "import os; os.write(2, b'F0101 1 gemm.cc:9] Check failed: tile\\n    @ 0x7f\\n'); os.abort()"


@pytest.mark.parametrize(
    ("call", "seconds", "reason"),
    [
        ((int, "many"), 60, "ValueError: invalid literal"),
        ((exec, ABORT), 60, r"crashed \(Abort.*\): Check failed: tile$"),
        ((os._exit, 3), 60, r"crashed \(exit status 3\)$"),
        ((time.sleep, 600), 0.2, "no result in 0.2 s"),
    ],
)
def test_a_failure_costs_one_call_and_its_process(child, call, seconds, reason):
    pid = child.call(os.getpid, seconds=60)
    with pytest.raises(Failure, match=reason):
        child.call(*call, seconds=seconds)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
    assert child.call(abs, -2, seconds=60) == 2


def test_a_process_that_cannot_start_is_tried_once(tmp_path):
    child = Child({}, functools.partial(os.mkdir, tmp_path / "parent" / "made"))
    for _ in range(2):
        with pytest.raises(CannotStart, match="FileNotFoundError"):
            child.call(abs, -2, seconds=60)
        (tmp_path / "parent").mkdir(exist_ok=True)


def test_a_hanging_call_ends_with_a_parent_that_is_killed(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    hang = f"import time; held = open({str(pipe)!r}, 'w'); time.sleep(600)"
    code = f"import os; from oxjax.runtime.child import Child; Child({{}}, os.getpid).call(exec, {hang!r}, seconds=600)"
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) as parent, pipe.open() as held:
        parent.kill()
        assert select.select([held], [], [], 60)[0], "the child still holds the pipe"
