import os
import random
from pathlib import Path

import numpy as np
import pytest

from oxjax.main import main
from oxjax.reporting.chart import Axis
from oxjax.reporting.report import digest
from tests.helpers import oxjax_cli
from tests.watching.helpers import MARKUP, Page, made_up


def report(*words):
    return main(["report", *map(str, words)])


def losses(*values):
    return [{"step": step, "loss": loss} for step, loss in enumerate(values, 1)]


def test_an_unfinished_run_with_nulls_and_rounds_needs_no_jax(tmp_path):
    rounds = [{"step": 5, "round": 1, "workers": [0, 2], "weights_sha256": "ab"}]
    run = made_up(tmp_path / "run", [*losses(8, None, 6, float("nan"), 2), *rounds, {"step": 5, "val_loss": None}])
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')
    done = oxjax_cli("report", run, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "jinja2" in imported and "jax" not in imported
    page = Page(Path(done.stdout.strip()))
    assert page.lines()[0] == [(20, 100), (60, 66.67), (100, 0)]
    assert {"Steps, unfinished", "Workers in each round"} <= set(page.texts)


def test_text_stays_text_and_nothing_is_loaded(tmp_path):
    sample = {"step": 1, "prompt": MARKUP, "sample": f"{MARKUP}\x1b[2J\u202e\ud800"}
    name = "<b onclick='x'>&é" + os.fsdecode(b"\xff")
    runs = made_up(tmp_path / name, [*losses(3), sample], {"sample.prompt": MARKUP}), made_up(tmp_path / "empty", [])
    assert report(*runs, "-o", tmp_path / "new/page.html") == 0
    page = Page(tmp_path / "new/page.html")
    assert {MARKUP, MARKUP + r"\x1b[2J\u202e\ud800", r"<b onclick='x'>&é\udcff"} <= set(page.texts)
    assert not {"script", "img"} & {tag for tag, _ in page.tags}
    active = [x for _, found in page.tags for key, x in found.items() if key.startswith(("on", "src", "href"))]
    assert active == ["data:,"]
    assert report(runs[1]) == 0
    assert "No step has been recorded yet." in Page(runs[1] / "report.html").texts


def test_runs_share_their_axes_and_are_told_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made_up(tmp_path / "a/run", losses(8, 2)), made_up(tmp_path / "b/run", losses(8, 8, 8, 5), {"train.seed": 77})
    assert report("a/run", "b/run") == 0
    page = Page(tmp_path / "report.html")
    assert [line[-1] for line in page.lines()] == [(50, 0), (100, 50)]
    assert {"a/run", "b/run"} <= set(page.texts)
    assert (page.texts.count("train.seed"), page.texts.count("train.seq_len")) == (2, 1)


def test_a_long_run_has_a_small_page_that_keeps_its_spike(tmp_path):
    records = losses(*(9.0 if step == 12_345 else 3.0 for step in range(30_000)))
    for record in records[20_000:]:  # A time limit moves the start of the decay to and fro.
        record["phase"] = "decay" if record["step"] % 2 == 0 or record["step"] > 25_000 else "stable"
    records += [{"step": 30_000, "prompt": "", "sample": f"number {i}"} for i in range(2000)]
    run = made_up(tmp_path, records)
    assert report(run) == 0
    page = Page(run / "report.html")
    assert (run / "report.html").stat().st_size < 60_000
    assert max(y for _, y in page.lines("polygon")[0]) == 100 and max(y for _, y in page.lines()[0]) < 2
    assert page.values("span", "title") == ["decay: steps 20,002 to 30,000"]
    assert {"number 0", "number 1999"} <= set(page.texts)


def test_phases_overlap_and_recur(tmp_path):
    names = ["warm-up", "stable", "decay", "stable", "decay"]  # The run was extended.
    records = [r | {"phase": names[i], "bag_size": 2 if i < 2 else 1} for i, r in enumerate(losses(*[1] * 5))]
    want = [("bags", 0, 2), ("decay", 2, 3), ("decay", 4, 5), ("warm-up", 0, 1)]
    assert sorted(digest(made_up(tmp_path, records), "").phases) == want


def test_any_values_stay_inside_their_axis():
    rng = random.Random(0)
    for _ in range(2000):
        pool = [0, 1, *(float(np.float32(rng.choice([1, 1, -1]) * 10 ** rng.uniform(-38, 38))) for _ in range(2))]
        low, high = sorted(rng.choices([*pool, pool[-1] * (1 + 1e-7)], k=2))
        axis = Axis.of_values(low, high, rng.random() < 0.3)
        assert 0 <= axis(low) <= axis(high) <= 100 and 2 <= len(axis.marks) <= 8, (low, high)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["absent"], "does not exist"),
        (["run", "."], "is not a run"),
        (["run", "-o", "run/metrics.jsonl"], "ends in .html"),
        (["newer"], "upgrade oxjax"),
    ],
)
def test_mistakes(tmp_path, monkeypatch, capsys, words, cause):
    monkeypatch.chdir(tmp_path)
    made_up(tmp_path / "run", losses(1)), made_up(tmp_path / "newer", [{"step": 1, "format_version": 2}])
    assert report(*words) == 2
    assert cause in capsys.readouterr().err and not list(tmp_path.rglob("*.html"))
