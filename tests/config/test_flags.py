import json
from pathlib import Path

import pytest

from oxjax import load_config
from tests.config.samples import KRILL, OLEANDER, OXIDIZR, assert_fields, write
from tests.helpers import TINY

SMALLEST = "--config.model.num_layers=1 --config.model.pattern=gqa --config.optim.name=adamw --seq-len 8"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-d a.bin --data b.bin", {"data.paths": ("a.bin", "b.bin")}),
        ("-d a --split x -d b --split y --column z", {"data.split": ("x", "y"), "data.column": ("z",)}),
        ("--seq-len 8 --grad-accum 3", {"train.seq_len": 8, "train.grad_accum": 3}),
        ("--batch-size 2", {"train.batch_size": 2, "train.batch_per_device": True}),
        ("--max-steps 41", {"train.max_steps": 41, "train.epochs": 3}),
        ("--max-steps 0", {"train.max_steps": None, "train.epochs": 3}),
        ("--max-steps 41 --config.train.epochs=5", {"train.max_steps": 41, "train.epochs": 5}),
        ("--steps 41", {"train.max_steps": 41, "train.epochs": None}),
        ("--max-checkpoints 0 --prefetch 0", {"checkpoint.keep": 0, "data.prefetch": 0}),
        ("--target-device CPU", {"mesh.platform": "cpu"}),
        ("--target-device gpu --gpus 0,1", {"mesh.platform": "auto", "mesh.devices": (0, 1)}),
        *((f"--dtype {word}", {"train.dtype": "float32"}) for word in ("f32", "fp32", "float32")),
        *((f"--dtype {word}", {"train.dtype": "float16"}) for word in ("f16", "FP16", "float16")),
        *((f"--dtype {word}", {"train.dtype": "bfloat16"}) for word in ("bf16", "bfloat16")),
        ("--heads 6", {"model.hidden_size": 48, "model.gqa.kv_heads": 3, "model.mlp.width": 192}),
        ("--head-dim 4 --config.model.hidden_size=40", {"model.hidden_size": 40, "model.gqa.head_dim": 4}),
        ("--config.sample.prompt -1.5 --config.train.remat -d a.bin", {"sample.prompt": "-1.5", "train.remat": True}),
    ],
)
def test_flags_on_an_oxidizr_file(cli, flags, expected):
    assert_fields(cli("-f", write(OXIDIZR, {"trainer.max_steps": 7}), *flags.split()).config, expected)


def test_max_steps_is_the_length_of_any_other_config(cli):
    config = cli("train", write(KRILL), "-d", "random", "--max-steps", 41).config
    assert_fields(config, {"train.max_steps": 41, "train.epochs": None})


def test_a_switch_takes_true_or_false_but_not_the_config_after_it(cli):
    config = cli("train", "--config.data.doc_masking", "False", "--config.train.remat", TINY).config
    assert_fields(config, {"data.doc_masking": False, "train.remat": True})


def test_oxidizrs_default_file(cli):
    assert "give one CONFIG" in cli("train", status=2).err
    Path("models").mkdir()
    write(OXIDIZR, name="models/nano.yaml")
    assert cli("train").config.workdir == "out"


def test_xtrains_flags_need_no_config(cli):
    flags = "--heads 3 --head-dim 16 --layers 5 --ffn 40 --steps 7 --batch 2 --seq 24 --max-lr 6e-4"
    config = cli("train", *flags.split(), "--val-tokens", "1e3", "--eval-every", 3).config
    expected = {"model.hidden_size": 48, "model.gqa.heads": 3, "model.gqa.kv_heads": 3, "model.gqa.head_dim": 16}
    expected |= {"model.num_layers": 5, "model.mlp.width": 40, "train.max_steps": 7, "train.batch_size": 2}
    expected |= {"train.seq_len": 24, "optim.adamw_lr": 6e-4, "data.val_tokens": 1000, "eval.every": 3}
    assert_fields(config, expected | {"workdir": "runs/tiny", "optim.name": "adamw", "model.gqa.qk_norm": True})


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--sync-backend NCCL", 0, "--sync-backend has no meaning"),
        ("--max-lr 0.1", 0, "Muon's stays 0.02"),
        ("--ffn 8 --config.model.pattern=gqa", 0, "model.mlp.width has no effect"),
        ("--config.bench.iters=3", 0, "bench.iters has no effect"),
        ("--sync-backend mpi", 2, "invalid choice"),
        ("--stopped-status 256", 2, "--stopped-status=256 must be between 0 and 255"),
        ("--heads 2", 2, "this config has none"),
        ("--steps 2 --max-steps 3", 2, "--max-steps and --steps both set train.max_steps"),
        ("--seq 2 --config.train.seq_len=3", 2, "set both by its short flag"),
        ("--gpus 0 --target-device cpu", 2, "cannot apply to a run on the CPU"),
        ("--target-device tpu", 2, "--target-device='tpu' is unknown"),
        ("--config.optim.muon_lr -1e-3", 2, "optim.muon_lr=-0.001 must be above 0"),
    ],
)
def test_a_flag_that_cannot_apply_says_so(cli, flags, status, message):
    assert message in cli("train", TINY, *flags.split(), status=status).err


@pytest.mark.parametrize("preset", ["nano", "tiny", "pico", "llama_124m"])
def test_lr_sets_the_peak_for_any_optimiser(cli, preset):
    result = cli("train", preset, "--lr", "7e-4")
    optim = result.config.optim
    assert optim.adamw_rate == 7e-4 and (optim.name == "adamw" or optim.muon_rate == 7e-4)
    assert "Warning" not in result.err


@pytest.fixture
def old_run():
    for step in (5, 10):
        Path(f"old/checkpoints/{step}").mkdir(parents=True)
    return Path("old").resolve()


@pytest.mark.parametrize(("path", "step"), [("old", None), ("old/checkpoints", None), ("old/checkpoints/5", "5")])
def test_resume_from_another_run(cli, old_run, path, step):
    config = cli("train", TINY, "--resume", path).config
    assert_fields(config, {"init.path": str(old_run), "init.checkpoint": step, "init.state": True})


def test_resume_from_the_same_run(cli, old_run):
    same = ("train", TINY, "--workdir", "old", "--resume")
    for word, resume in (("old", "local"), ("old/checkpoints/10", "local"), ("NEVER", "never"), ("True", "local")):
        result = cli(*same, word)
        assert (result.resume, result.config.init.path) == (resume, None)
    assert "give another --workdir" in cli(*same, "old/checkpoints/5", status=2).err


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("theirs", "oxidizr's weight files"),
        ("theirs/nano_512_117m_f32_step_100.safetensors", "oxidizr's weight files"),
        ("export", "--from"),
        (".", "holds no oxjax checkpoint"),
        ("nowhere", "must be auto, local, remote, never, or a run folder"),
    ],
)
def test_resume_refuses_what_is_no_run(cli, path, message):
    for file in map(Path, ("theirs/nano_512_117m_f32_step_100.safetensors", "export/model.safetensors")):
        file.parent.mkdir()
        file.touch()
    assert message in cli("train", TINY, "--resume", path, status=2).err


def test_krills_resume_key(cli):
    def run(value, *flags, status=0):
        return cli("train", write(KRILL, {"train.resume": value}), "-d", "random", *flags, status=status)

    assert [run(value).resume for value in (None, "Auto", False, 0, "none")] == ["auto"] * 2 + ["never"] * 3
    assert [run(value).resume for value in (True, "yes", "local", "remote")] == ["local"] * 3 + ["remote"]
    assert run("remote", "--resume", "never").resume == "never"


@pytest.mark.slow
def test_bench_sweeps_and_profiles(cli):
    flags = "--config.bench.batch_sizes=4,2 --config.bench.profile --iters 2 --warmup 0 --workdir w --json"
    result = cli("bench", TINY, *flags.split(), *SMALLEST.split())
    facts = json.loads(result.out)
    speeds = {entry["batch_size"]: entry["tokens_per_second"] for entry in facts["sweep"]}
    assert list(speeds) == [2, 4]
    assert facts["tokens_per_second"] == speeds[facts["batch_size"]] == max(speeds.values())
    assert (facts["iters"], facts["tokens_per_step"]) == (2, 8 * facts["batch_size"])
    work = facts["tokens_per_second"] * facts["training_flops_per_token"]
    assert facts["mfu"] == pytest.approx(work / facts["peak_flops"])
    assert facts["peak_memory_bytes"] > facts["weight_bytes"]
    assert list(Path("w/profile/batch_2").rglob("*.xplane.pb"))
    assert "no effect" not in result.err


@pytest.mark.slow
def test_oleanders_bench_mode(cli):
    changes = {"mode": "Bench", "bench": {"iters": 1, "warmup": 0, "profile": False}, "train.grad_accum_steps": 1}
    path = write(OLEANDER, changes)
    assert load_config(path).bench.batch_sizes == (16, 32)
    result = cli("train", path, "--batch-size", 2, "--config.mesh.data=1", *SMALLEST.split())
    assert result.config is None
    assert "the median of 1 steps" in result.out and "Batch" not in result.out
