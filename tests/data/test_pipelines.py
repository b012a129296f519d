"""Whole pipelines: krill's four commands, a mixture, a killed process, and a data set on a Hub."""

import hashlib
import http.server
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import datasets
import pytest
import yaml

from oxjax.tokenizer import Tokenizer
from tests.data.samples import json_lines, shards_in, stories, write
from tests.helpers import ROOT, TINY, exhaustive, prose, records, shared


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama-pico-1k", exhaustive("qwen-pico-1k")])
def test_krills_configs(name, cli):
    lines = shared("corpus", "wikitext2", "valid.txt").read_text("utf-8").splitlines()
    docs = [line for line in lines if len(line) > 900][:14]
    datasets.Dataset.from_dict({"text": [*docs, docs[0], "short", None]}).to_parquet("set/data/train-0.parquet")
    config = yaml.safe_load(shared("configs", "krill", f"{name}.yaml").read_text())
    config["datasets"][0]["path"], config["tokenizer"]["hub_id"] = "set", "./tknz"
    config["train"]["micro_batch_size"] = 1
    path = write("krill.yaml", yaml.safe_dump(config))

    cli("train-tokenizer", path)
    tokenizer = Tokenizer.load("tknz")
    assert tokenizer.codec.special["<|boundary|>"] == tokenizer.eos_id == tokenizer.vocab_size - 11
    assert Path(cli("preprocess", path).out.strip()) == Path(config["preprocess"]["prepared_path"])
    (source,) = json.loads(cli("inspect-dataset", path, "--json").out)["sources"]
    counts = {fate: count["documents"] for fate, count in source["counts"].popitem()[1].items()}
    assert counts == {"read": 17, "kept": 14, "duplicate": 1, "empty": 1, "min_chars": 1}
    assert "Tokenizing" not in cli("train", path, "--gpus=0", "--config.sample.max_tokens=0").err
    assert len(records(config["train"]["output_dir"], "loss")) == source["rows"] > 1


def test_train_makes_what_it_needs_and_names_each_sources_epochs(cli):
    flags = ["train", TINY, "--config.model.pattern=gqa", "--config.model.num_layers=1", "--config.optim.name=adamw"]
    flags += ["-d", write("a.txt", prose(40)), "-d", write("b.jsonl", json_lines([prose(400, 1)]))]
    flags += ["--val-data", write("c.txt", prose(20, 2)), "--tokenizer=./new", "--config.tokenizer.create"]
    flags += ["--max-steps=4", "--config.sample.max_tokens=0", "--config.data.prepared=out"]
    banner = cli(*flags, "--config.data.weights=3,1").err
    tokenizer = Tokenizer.load("new")
    for name, text, taken in (("a.txt", prose(40), 12), ("b.jsonl", prose(400, 1), 4)):
        rows = len(tokenizer.encode(text)) // 32
        assert f"{name}: {rows * 32 + 1:,} tokens, {taken / rows:.2f} epochs" in banner
    assert records("runs/tiny", "val_loss")[0]["val_tokens"] == len(tokenizer.encode(prose(20, 2)))
    assert sorted(path.name for path in Path("out").iterdir()) == ["source-1", "source-2", "validation"]
    assert "data.weights=(3.0, 1.0), not (1.0, 1.0)" in cli(*flags, "--config.data.weights=1,1", status=2).err


def patched(change):
    return [sys.executable, "-c", f"{change}; from oxjax.main import main; raise SystemExit(main())", "preprocess"]


@pytest.mark.slow
def test_a_killed_preprocessing_resumes(tmp_path):
    command = patched("from oxjax.data import preprocess; preprocess.SHARD_BYTES = 20_000")
    command += [write(tmp_path / "a.jsonl", json_lines(stories(20_000) * 2)), "--tokenizer=bytes"]
    command += ["--config.data.deduplicate", "-o"]
    subprocess.run([*command, tmp_path / "whole"], check=True, cwd=ROOT)
    with subprocess.Popen([*command, tmp_path / "killed"], cwd=ROOT) as process:
        while not Path("killed/00005.u16.bin").exists() and process.poll() is None:
            time.sleep(0.001)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    written = Path("killed/00004.u16.bin").stat().st_ino
    subprocess.run([*command, tmp_path / "killed"], check=True, cwd=ROOT)
    assert (shards_in("killed"), Path("killed/00004.u16.bin").stat().st_ino) == (shards_in("whole"), written)
    assert Path("killed/manifest.json").read_bytes() == Path("whole/manifest.json").read_bytes()


class Hub(http.server.BaseHTTPRequestHandler):
    """Just enough of the Hub for the real client to read the data set someone/stories."""

    commit = "0" * 40
    card = "---\nconfigs:\n- config_name: a\n  data_files: a.jsonl\n- config_name: b\n  data_files: b.jsonl\n---\n"
    files = {"README.md": card, "a.jsonl": json_lines("xy"), "b.jsonl": json_lines(stories(9))}  # noqa: RUF012

    def do_GET(self):
        path, status, body = self.path.partition("?")[0], 200, "{}"
        listing = [
            {"type": "file", "path": name, "size": len(x.encode()), "oid": name} for name, x in self.files.items()
        ]
        if "someone/stories" not in path:
            status = 404
        elif "/resolve/" in path:
            body = self.files.get(path.rpartition("/")[2], "")
            status = 200 if body else 404
        elif "/tree/" in path or "/paths-info/" in path:
            asked = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            body = json.dumps([entry for entry in listing if not asked or entry["path"] in asked])
        else:
            body = json.dumps({"id": "someone/stories", "sha": self.commit})
        self.send_response(status)
        headers = {"X-Repo-Commit": self.commit, "ETag": hashlib.sha1(body.encode()).hexdigest()}
        if status == 404:
            headers["X-Error-Code"] = "EntryNotFound" if "someone/stories" in path else "RepoNotFound"
        for name, value in (headers | {"Content-Length": len(body.encode())}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode() * (self.command != "HEAD"))

    def log_message(self, *_):
        pass

    do_HEAD = do_POST = do_GET


@pytest.mark.slow
def test_a_data_set_by_its_hub_id(cli, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hf")}
        env |= {"HF_TOKEN": "hf_secret", "HF_HUB_DISABLE_XET": "1"}

        def preprocess(*flags, status=0):
            command = patched("import datasets; datasets.config.USE_PARQUET_EXPORT = False")  # That is another host.
            done = subprocess.run([*command, *flags], env=os.environ | env, cwd=ROOT, capture_output=True, text=True)
            assert done.returncode == status, done.stderr
            return done

        sliced = preprocess("-d", "someone/stories:b", "--tokenizer=bytes", "--split=train[:4]")
        capped = ["--config.data.streaming", "--config.data.max_documents=4"]
        streamed = preprocess("-d", "someone/stories:b", "--tokenizer=bytes", *capped)
        refusals = [preprocess("-d", "nobody/home", *more, status=2).stderr for more in ([], ["--tokenizer=no/one"])]
        server.shutdown()
    for done in (sliced, streamed):
        assert cli("decode", "-d", done.stdout.strip()).out.split("<|endoftext|>") == [*stories(4), ""]
    assert "nobody/home is not on disk, and as a Hub id it cannot be read" in refusals[0]
    assert "the tokenizer no/one is not on disk, and the Hub did not give it" in refusals[1]
    assert "hf_secret" not in "".join(refusals)
