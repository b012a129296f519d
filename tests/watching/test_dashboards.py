import json
import logging
import struct
import sys

import numpy as np
import pytest

import oxjax
from oxjax.errors import UserError
from oxjax.reporting import records as metrics
from oxjax.reporting.records import Reporter
from oxjax.reporting.report import digest
from oxjax.storage.checkpoint import Progress
from oxjax.trainer import write_report
from tests.helpers import records, tiny
from tests.watching.helpers import MARKUP, Page, made_up

pytest.importorskip("tensorboard")
KEY = "0123456789abcdef" * 2 + "01234567"


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """W&B, with no server and no error reports, and with its own files in the test's folder."""
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "API_KEY": KEY}
    for name, value in (settings | {f"{kind}_DIR": tmp_path / kind for kind in ("CACHE", "CONFIG", "DATA")}).items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    wandb = pytest.importorskip("wandb")
    yield
    wandb.teardown()


@pytest.fixture
def warnings(monkeypatch):
    seen = []
    monkeypatch.setattr(logging.Logger, "warning", lambda _, text, *values: seen.append(text % values))
    return seen


def tensorboard_of(run):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    events = EventAccumulator(str(run / "tensorboard"), tensor_size_guidance={"scalars": 0}).Reload()
    tags = events.Tags()["tensors"]
    return {tag: [(e.step, make_ndarray(e.tensor_proto).item()) for e in events.Tensors(tag)] for tag in tags}


def wandb_rows(run):
    """An offline run is a LevelDB log of protocol buffers, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(run.glob("wandb/offline-*/*.wandb"), key=lambda path: path.stat().st_mtime):
        data, at, message = path.read_bytes(), 7, b""
        while (at := at + (-at % 32768 if -at % 32768 < 7 else 0)) + 7 <= len(data):
            size, kind = struct.unpack_from("<4xHB", data, at)
            message, at = message + data[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):  # Whole, or the last piece.
                items, message = Record.FromString(message).history.item, b""
                if items:
                    yield {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def write(run, overrides, start, new):
    writers = metrics.Dashboards(tiny(overrides), run, Progress("", None, step=start, run_id="abc"))
    reporter = Reporter(run / "metrics.jsonl", start, False, writers)
    for record in new:
        reporter.record(record)
    reporter.close()


def test_tensorboard_forgets_the_steps_that_a_resumed_run_makes_again(tmp_path):
    from tensorboard.plugin_util import markdown_to_safe_html

    sample = {"step": 3, "prompt": "# Once\n\n", "sample": f"![](x) {MARKUP}"}
    write(tmp_path, {"log.tensorboard": True}, 0, [{"step": step, "loss": 9.0} for step in range(1, 6)])
    write(tmp_path, {"log.tensorboard": True}, 2, [{"step": 3, "loss": 1.0, "grad_norm": float("inf")}, sample])
    found = tensorboard_of(tmp_path)
    assert found.keys() == {"loss", "sample"} and found["loss"] == [(1, 9), (2, 9), (3, 1)]
    (tmp_path / "shown.html").write_text(markdown_to_safe_html(found["sample"][0][1]))
    assert sample["prompt"] + sample["sample"] in Page(tmp_path / "shown.html").texts


@pytest.mark.parametrize("method", ["__init__", "write", "close"])
def test_a_failing_writer_warns_once_and_quotes_no_key(tmp_path, monkeypatch, warnings, method):
    def fail(*_):
        raise RuntimeError(f"bad key {KEY}")

    monkeypatch.setattr(metrics.TensorBoard, method, fail)
    write(tmp_path, {"log.tensorboard": True}, 0, [{"step": step, "loss": 1.0} for step in (1, 2)])
    assert len(records(tmp_path, "loss")) == 2
    assert len(warnings) == 1 and "TensorBoard failed (bad key …)" in warnings[0]


def test_a_page_that_cannot_be_written_only_warns(tmp_path, warnings):
    (made_up(tmp_path, []) / "report.html").mkdir()
    write_report(tmp_path)
    assert "report.html was not written" in warnings[0]


@pytest.mark.parametrize(
    ("field", "module"), [("tensorboard", "tensorboard.summary.writer.record_writer"), ("wandb_project", "wandb")]
)
def test_a_missing_extra_is_named_before_any_work(tmp_path, monkeypatch, field, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=f"log.{field} needs oxjax's extra"):
        oxjax.train(tiny({"workdir": tmp_path / "run", "data.paths": "random", f"log.{field}": "true"}))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_real_run_that_crashes_and_resumes(tmp_path, monkeypatch, offline):
    run, show, crashes = tmp_path / "run", Reporter.progress, [9]
    settings = {"model.pattern": "gqa+moe", "model.num_layers": 1, "optim.name": "adamw", "data.paths": "random"}
    settings |= {"train.max_steps": 20, "eval.every": 10, "log.tensorboard": True, "log.wandb_project": "tests"}
    config = tiny(settings | {"workdir": run})

    def progress(self, record, *rest):
        if record["step"] in crashes:
            raise ZeroDivisionError(crashes.pop())
        show(self, record, *rest)

    monkeypatch.setattr(Reporter, "progress", progress)
    with pytest.raises(ZeroDivisionError):
        oxjax.train(config)
    assert (digest(run, "").total_steps, digest(run, "").finished) == (20, False)
    assert oxjax.train(config).steps_taken == 15

    for key in ("loss", "val_loss", "expert_load_max"):
        want = np.array([(record["step"], record[key]) for record in records(run, key)])
        assert np.array(tensorboard_of(run)[key]) == pytest.approx(want)
        assert np.array([(row["_step"], row[key]) for row in wandb_rows(run) if key in row]) == pytest.approx(want)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]

    loads, last = records(run, "expert_load"), records(run, "loss")[-1]
    shares = loads[-1]["expert_load"]["0"]
    assert [record["step"] for record in loads] == [10, 20] and len(shares) == config.model.moe.experts
    assert np.mean(shares) == pytest.approx(1, abs=1e-3)
    assert last["expert_load_min"] == min(shares) < max(shares) == last["expert_load_max"]

    (run / "report.html").unlink()  # As if it had been killed just before.
    oxjax.train(config)
    page = Page(run / "report.html")
    assert page.values("span", "title")[:2] == ["warm-up: steps 1 to 8", "decay: steps 13 to 20"]
    assert {"Steps, finished", "Expert load", "Gradient norm", "Tokens per second"} <= set(page.texts)
