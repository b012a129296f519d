"""The quickstart, and the Python API at large, in a real Jupyter kernel."""

import json
import os
from unittest.mock import Mock

import pytest

import oxjax
from tests.helpers import ROOT, records

NOTEBOOK = ROOT / "notebooks" / "quickstart.ipynb"
SMALL = {"tokenizer.vocab_size": 512, "train.seq_len": 32, "train.batch_size": 4, "train.dtype": "float32"}
SMALL |= {"model.num_layers": 1, "model.hidden_size": 32, "optim.name": "adamw", "sample.max_tokens": 0}
STATE = """
import logging, signal, sys
def state():
    handlers = [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    return handlers, sys.stdout, sys.stderr, [*sys.argv], [*logging.getLogger("oxjax").handlers]
"""


def test_the_notebook_stores_no_outputs():
    assert not any(
        cell.get("outputs") or cell.get("execution_count") for cell in json.loads(NOTEBOOK.read_text())["cells"]
    )


@pytest.mark.parametrize(
    ("present", "extra", "upgraded"),
    [
        ([], "", []),
        (["transformers", "datasets", "jax_cuda12_plugin"], "[cuda12]", ["transformers", "datasets"]),
        (["jax_cuda13_plugin"], "[cuda13]", []),
        (["transformers", "libtpu"], "[tpu]", ["transformers"]),
    ],
)
def test_installing_names_what_must_be_upgraded_together(present, extra, upgraded, monkeypatch):
    (cell,) = (cell for cell in json.loads(NOTEBOOK.read_text())["cells"] if cell["id"] == "install")
    with monkeypatch.context() as patch:
        patch.setattr("importlib.util.find_spec", lambda name: name in present)
        patch.setattr("shutil.which", lambda _: None)
        patch.setattr("subprocess.run", pip := Mock(return_value=Mock(returncode=0)))
        exec("".join(cell["source"]).replace('SOURCE = ""', f"SOURCE = {str(ROOT)!r}"), {})
    assert pip.call_args.args[0][5:] == [f"oxjax{extra} @ {ROOT.as_uri()}", *upgraded, "ipywidgets", "matplotlib"]


@pytest.mark.slow
def test_the_notebook_runs_and_an_interrupt_keeps_a_run(tmp_path, text_file, monkeypatch):
    import nbformat
    from jupyter_core.utils import run_sync
    from nbclient import NotebookClient
    from nbformat.v4 import new_code_cell

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbformat.validate(notebook)
    small = SMALL | {"data.paths": [str(text_file)]}
    place = [cell.id for cell in notebook.cells].index("settings") + 1
    notebook.cells.insert(place, new_code_cell(f"STEPS = 12\nSETTINGS |= {small}\n{STATE}\nbefore = state()"))
    client = NotebookClient(notebook, timeout=400, resources={"metadata": {"path": tmp_path}})

    def run(cell):
        notebook.cells.append(cell)
        return client.execute_cell(cell, len(notebook.cells) - 1).outputs

    with client.setup_kernel():
        outputs = {cell.id: client.execute_cell(cell, i).get("outputs", []) for i, cell in enumerate(notebook.cells)}
        client.set_widgets_metadata()

        # Interrupted as by Jupyter's stop button, once the bar shows that steps are being made.
        process_message, waiting = client.process_message, [True]

        def interrupt(message, *rest):
            if waiting and "tokens/s" in str(message["content"]):
                waiting.clear()
                run_sync(client.km.interrupt_kernel)()
            return process_message(message, *rest)

        client.process_message, client.allow_error_names = interrupt, ["Stopped"]
        long = "oxjax.train(oxjax.load_config('nano_start', SETTINGS | {'workdir': 'long', 'train.max_steps': %d}))"
        error = run(new_code_cell(long % 1_000_000))[-1]
        stopped = oxjax.load_metrics(tmp_path / "long")[-1]["step"]
        assert error.traceback == [f"Stopped. The same call will continue from step {stopped:,}"]
        run(new_code_cell(f"assert {long % (stopped + 3)}.steps_taken == 3"))
        assert [record["step"] for record in records(tmp_path / "long", "loss")] == list(range(1, stopped + 4))
        run(new_code_cell("assert state() == before, (state(), before)"))

    def printed(name, stream="stdout"):
        return "".join(output.text for output in outputs[name] if output.get("name") == stream)

    for name in ("train", "swap", "resume"):
        shown = {kind for output in outputs[name] for kind in output.get("data", ())}
        assert {"image/png", "application/vnd.jupyter.widget-view+json"} <= shown
        assert "Warning" not in printed(name, "stderr")
    widgets = next(iter(notebook.metadata.widgets.values()))["state"].values()
    bars = [(w["state"]["value"], w["state"]["max"]) for w in widgets if w["model_name"] == "FloatProgressModel"]
    assert bars[-3:] == [(12, 12), (12, 12), (24, 24)]
    assert "Layers   mamba2" in printed("train", "stderr") and "Layers   gqa" in printed("swap", "stderr")
    assert printed("resume") == "Took 12 more steps, to step 24\n" and not printed("install")
    assert printed("generate").startswith("def ") and printed("generate").strip() != "def"
    assert "model.safetensors" in printed("export") and oxjax.load_model(tmp_path / "runs/my-model").step == 24
