"""A file that is only data runs nothing, publishes no other file, starts no upload and exhausts nothing."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from oxjax import UserError, files, load_config, load_metrics
from oxjax.config.load import save_config, set_by_user
from oxjax.config_loader import is_config
from oxjax.main import main
from oxjax.storage import checkpoint
from tests.config.samples import OXIDIZR, write
from tests.helpers import ROOT, TINY

CODE = "open('ran', 'w').close()\n"
CONFIG = {"format_version": 2}


def run_folder(overrides):
    Path("run/checkpoints/1").mkdir(parents=True)
    save_config(load_config("nano", overrides), Path("run/config.json"))
    return "run"


@pytest.mark.parametrize("command", ["info", "train", "bench", "doctor", "preprocess", "generate"])
def test_a_config_that_names_python_does_not_run_it(cli, command):
    Path("x.py").write_text(CODE)
    path = write(CONFIG, {"init.path": "x.py", "init.architecture": True})
    assert "would be run" in cli(command, path, status=2).err
    assert not Path("ran").exists()


@pytest.mark.parametrize("resume", ["auto", "never", "remote"])
def test_a_run_that_only_seems_to_resume_does_not_run_its_origin(resume):
    Path("x.py").write_text(CODE)
    assert main(["train", run_folder({"init.path": "x.py", "init.architecture": True}), "--resume", resume]) == 2
    assert not Path("ran").exists()


def test_a_repository_that_is_also_a_python_file_is_not_run(cli):
    Path("a").mkdir()
    Path("a/b.py").write_text(CODE)
    assert "holds no model yet" in cli("generate", write(CONFIG, {"hub.repo": "a/b.py"}), "--prompt=A", status=2).err
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("name", "text", "config"),
    [
        ("a.py", CODE, False),
        ("a.py", "class Layer:\n    def get_config(self): ...\n", False),
        ("a.py", f'"""\ndef get_config():\n"""\n{CODE}', False),
        ("a.py", "print 'Python 2'\n", False),
        ("a.py", f"{CODE}def get_config(): ...\n", True),
        ("a.py", "def get_config():\nreturn\n", True),
        ("a.json", '[{"model": {}}]', False),
        ("a.json", '{"text": "a"}\n{"text": "b"}\n', False),
        ("a.json", '{"data": [{"text": "a"}]}', False),
        ("a.json", '{"model": "gpt2", "text": "a"}', False),
        ("a.json", '{"train": {"seq_ln": 8}}', True),
        ("a.json", '{"train": {"seq_len": 8,}}', True),
        ("a.json", '{"preset": "full"}', True),
        ("a.yaml", "trian: {}", True),
    ],
)
def test_data_is_told_from_a_config_without_running_it(name, text, config):
    Path(name).write_text(text)
    assert is_config(name) == config
    assert not is_config(f"*{Path(name).suffix}")
    assert not Path("ran").exists()


def test_data_may_be_the_first_argument_whatever_its_suffix(cli):
    Path("scraped.py").write_text(CODE * 9)
    Path("notes.json").write_text(json.dumps([{"text": letter * 99} for letter in "abc"]))
    for name, tokens in (("scraped.py", 9 * len(CODE) + 1), ("notes.json", 3 * 100)):
        shown = cli("inspect-dataset", name, "--tokenizer=bytes", "--seq-len=8", "--json").out
        assert json.loads(shown)["sources"][0]["tokens"] == tokens
    Path("either.py").write_text(f"{CODE}from sklearn import get_config\n")
    assert "may be a config or data" in cli("preprocess", "either.py", status=2).err
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["a.yaml", "a.json", "run"])
def test_uploads_wait_for_their_flags(cli, name):
    keys = {"hub.repo": "a/b", "hub.push": True, "log.wandb_project": "theirs"}
    source = run_folder(keys) if name == "run" else write(CONFIG, keys, name)
    plain, asked = cli("train", source), cli("train", source, "--push", "--config.log.wandb_project=mine")
    assert (plain.config.hub.push, plain.config.log.wandb_project) == (False, None)
    assert "until --push is given" in plain.err and "Nothing is sent to W&B" in plain.err
    assert (asked.config.hub.push, asked.config.hub.repo, asked.config.log.wandb_project) == (True, "a/b", "mine")
    assert "is given" not in asked.err
    assert not load_config(source).hub.push


def test_a_file_makes_only_its_own_repository_public():
    path = write(CONFIG, {"hub.repo": "a/b", "hub.private": False})
    overrides = [{}, {"hub.repo": "me/mine"}, {"hub.repo": "me/mine", "hub.private": False}]
    assert [load_config(path, {"hub.push": True} | more).hub.private for more in overrides] == [False, True, False]


def test_a_python_config_may_upload():
    Path("a.py").write_text("def get_config():\n    return {'hub': {'repo': 'a/b', 'push': True}}\n")
    assert load_config("a.py").hub.push


def test_diloco_on_the_hub_needs_a_flag(cli):
    path = write(CONFIG, {"diloco": {"enabled": True, "transport": "hub", "support_repo_id": "a/b"}})
    assert "would upload to a/b: give --push" in cli("train", path, status=2).err
    assert "would upload" in cli("info", path, "-o", "mine.py", status=2).err
    for flag in ("--push", "--config.diloco.support_repo_id=me/work"):
        assert cli("train", path, flag).config.diloco.on_hub


def test_a_private_file_is_no_chat_template():
    Path("secret.txt").write_text("private")
    Path("link.jinja").symlink_to("secret.txt")
    for name, message in (("secret.txt", r"ends in \.jinja"), ("link.jinja", "is a link")):
        with pytest.raises(UserError, match=message):
            load_config(write(CONFIG, {"tokenizer.chat_template": name}))
    assert load_config(TINY, {"tokenizer.chat_template": "link.jinja"}).tokenizer.chat_template == "link.jinja"

    saved = Path(run_folder({"tokenizer.path": "bytes", "tokenizer.chat_template": "a.jinja"}), "config.json")
    saved.write_text(saved.read_text().replace("a.jinja", "secret.txt"))
    config = load_config("run")  # It resumes with the tokenizer and the template that it has stored.
    assert config.tokenizer.chat_template is None
    assert not {"tokenizer.path", "tokenizer.chat_template"} & set_by_user(config)


def aliases(first, later):
    return "\n".join([f"a0: &a0 {first}", *(f"a{i + 1}: &a{i + 1} {later.replace('*', f'*a{i}')}" for i in range(40))])


def hf_config(model_type, **keys):
    return json.dumps({"model_type": model_type, **keys})


def nested(depth):
    return '{"model": ' * depth + "1" + "}" * depth


RECORD = {"model": {"vocab_size": 8}, "seq_len": 8, "doc_masking": True, "step": 1, "tokenizer_sha256": None}
TOO_MUCH = {
    "lists.yaml": (aliases("[x, x]", "[*, *]"), "aliases expand beyond the limit"),
    "sections.yaml": (aliases("{x: 1}", "{x: *, y: *}"), "aliases expand beyond the limit"),
    "merges.yaml": (aliases("{x: 1}", "{<<: [*, *]}"), "beyond the limit"),
    "deep.yaml": ("model: " + "[" * 900 + "]" * 900, "limit of 64 levels"),
    "deep.json": (nested(900), "limit of 64 levels"),
    "deeper.json": (nested(50_000), "limit of 64 levels"),
    "quoted.yaml": (f"export: {{meta_extra: '{nested(900)}'}}", "must be a JSON object"),
    "layers.yaml": ("model: {num_layers: 1e9}", "model.num_layers=1000000000 must be at most 1,024"),
    "width.yaml": ("model: {hidden_size: 1e6}", "model.hidden_size=1000000 must be at most 65,536"),
    "mlp.yaml": ("model: {mlp: {width: 1e6}}", "must be at most 262,144"),
    "taps.yaml": ("model: {pattern: mamba2, mamba2: {conv_size: 1e9}}", "must be at most 1,024"),
    "steps.yaml": ("optim: {muon_ns_steps: 1e9}", "must be at most 1,024"),
    "sequence.yaml": ("train: {seq_len: 1e12}", "must be at most 16,777,216"),
    "oxidizr.json": (json.dumps(OXIDIZR).replace('"num_layers": 4', '"num_layers": 1e9'), "must be at most 1,024"),
    "oleander.json": ('{"preset": "full", "model": {"num_groups": 1e9}}', "must be at most 1,024"),
    "llama/config.json": (hf_config("llama", num_hidden_layers=10**9), "must be at most 1,024"),
    "qwen3/config.json": (hf_config("qwen3", num_hidden_layers=10**9), "must be at most 1,024"),
    "mamba/config.json": (hf_config("mamba", hidden_size=10**6), "must be at most 65,536"),
    "own/config.json": (hf_config("oxjax", oxjax=RECORD | {"model": {"num_layers": 10**9}}), "must be at most 1,024"),
    "long/config.json": (hf_config("oxjax", oxjax=RECORD | {"seq_len": 10**12}), "must be at most 16,777,216"),
    "deep/config.json": (nested(900), "limit of 64 levels"),
    "deeper/config.json": (nested(200_000), "limit of 64 levels"),
    "large/config.json": ("", "limit of 64 MiB"),
}
UNDER_LIMITS = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
from oxjax.main import main
for name in sys.argv[1:]:
    assert main(["info", name]) == 2, name
"""


@pytest.mark.slow
def test_what_passes_a_limit_is_refused_in_one_line_with_little_memory_and_time():
    for name, (text, _) in TOO_MUCH.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    os.truncate("large/config.json", 4 << 30)
    command = [sys.executable, "-c", UNDER_LIMITS, *(Path(name).parts[0] for name in TOO_MUCH)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert done.returncode == 0, done.stderr
    for line, (_, message) in zip(done.stderr.splitlines(), TOO_MUCH.values(), strict=True):
        assert message in line and len(line) < 400


def test_a_deeply_nested_record_of_a_run_counts_as_damaged():
    run = Path(run_folder({}))
    for path in (run / "metrics.jsonl", run / "checkpoints/1" / files.CHECKPOINT_RECORD):
        path.parent.mkdir(exist_ok=True)
        path.write_text(nested(200_000) + '\n{"step": 1}\n')
    assert load_metrics(run) == [{"step": 1}]
    with pytest.raises(checkpoint.Damaged):
        checkpoint.read_progress(run / "checkpoints", 1)


@pytest.fixture
def unprivileged(monkeypatch):
    """Yields a folder of a user who, unlike root, cannot write to a read-only folder."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            monkeypatch.setattr(tempfile, "tempdir", folder)
            yield Path(folder)
    finally:
        os.seteuid(user)


@pytest.mark.parametrize("existing", ["", "oxjax/tokens"])
def test_a_read_only_cache_is_replaced_by_a_private_one(unprivileged, existing, monkeypatch):
    (unprivileged / "cache" / existing).mkdir(0o555, parents=True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(unprivileged / "cache"))
    folder = files.cache_dir("tokens")
    files.write_bytes(folder / "a", b"kept")
    files._temporary_cache.cache_clear()  # As in a later process.
    assert (files.cache_dir("tokens") / "a").read_bytes() == b"kept"

    folder.parent.chmod(0o777)
    files._temporary_cache.cache_clear()
    assert not any(files.cache_dir("tokens").iterdir())  # Anyone could have put programs in the first.
