"""Runs of several processes on loopback, through the launch scripts."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
from jax._src.compiler import get_compile_options
from jax.experimental.compilation_cache import compilation_cache

import oxjax
from oxjax.files import saved_steps
from oxjax.runtime import distributed
from oxjax.runtime.launch import Place
from oxjax.storage.run_folder import RunFolder
from tests.helpers import ROOT, assert_close, command, records
from tests.runs.helpers import AWKWARD, FLAGS, ODD_NAME, PROGRAM, at_step, free_port, reach, running, train

MIXED = {"data.paths": None, "data.weights": "1,2", "mesh.data": None, "tst.bag_size": 2, "tst.phase_fraction": 0.5}
MIXED |= {"tst.reset_opt_at_switch": True, "sample.prompt": AWKWARD, "sample.max_tokens": 2}
MIXED |= {"eval.max_tokens": 13 * 32}  # A prime number of rows.


def free_address():
    return f"127.0.0.1:{free_port()}"


def ranks(stack, *arguments, env=None):
    place = {"OXJAX_COORDINATOR": free_address(), "OXJAX_NUM_PROCESSES": "2"} | (env or {})
    arguments = command("train", *FLAGS, "--config.mesh.data=none", *arguments)
    return [stack.enter_context(running(*arguments, env=place | {"OXJAX_PROCESS_ID": str(i)})) for i in range(2)]


@pytest.mark.parametrize("values", [("h:1", "2", ""), ("h", "2", "0"), ("h:1", "2", "2"), ("", "2", "0")])
def test_a_place_that_is_half_given_is_refused(values):
    with pytest.raises(oxjax.UserError, match="OXJAX_COORDINATOR="):
        Place.of(dict(zip(("OXJAX_COORDINATOR", "OXJAX_NUM_PROCESSES", "OXJAX_PROCESS_ID"), values, strict=True)))


@pytest.fixture
def own_cache(tmp_path):
    settings = {"jax_compilation_cache_dir": str(tmp_path), "jax_persistent_cache_min_compile_time_secs": 0}
    settings["jax_enable_compilation_cache"] = True
    before = {name: getattr(jax.config, name) for name in settings}
    for values in (settings, before):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        if values is settings:
            yield tmp_path


@pytest.mark.older_jax
@pytest.mark.parametrize("processes", [1, 2])
def test_several_processes_use_no_cache_even_one_that_a_script_has_opened(processes, own_cache, monkeypatch):
    def compile_and_ask_the_cache():
        asked = []
        with monkeypatch.context() as patch:
            patch.setattr("jax._src.compilation_cache.get_executable_and_time", lambda *_: (asked.append(1), None))
            jax.jit(lambda x: x + 1)(np.ones(3))
        return bool(asked)

    assert compile_and_ask_the_cache()
    with monkeypatch.context() as patch:
        patch.setattr(jax, "process_count", lambda: processes)
        distributed.avoid_cached_programs()
    assert compile_and_ask_the_cache() == (processes == 1)
    options = get_compile_options(1, 1)
    autotune_cache = options.executable_build_options.debug_options.xla_gpu_per_fusion_autotune_cache_dir
    assert bool(autotune_cache) == (processes == 1)


@pytest.mark.slow
def test_from_one_process_to_two_and_back(tmp_path, text_file, monkeypatch):
    (other := tmp_path / "other.txt").write_text(text_file.read_text().upper())
    settings = MIXED | {"data.paths": json.dumps([str(text_file), str(other)]), "train.max_steps": 60}
    alone, run = tmp_path / "alone", tmp_path / "a 'run'"
    train(alone, settings | {"mesh.data": 1})
    at_step(monkeypatch, 7, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        train(run, settings | {"mesh.data": 1})

    flags = [f"--config.{name}={value}" for name, value in (settings | {"mesh.fsdp": 2}).items()]
    with running(ROOT / "launch/local.sh", 2, *FLAGS, *flags, "--workdir", run, env=PROGRAM) as launcher:
        reach(launcher, 41)  # Beyond the switch from bags, a validation and a sample.
        launcher.terminate()
        _, log = launcher.communicate(timeout=200)
    assert launcher.returncode == 0, log
    assert log.count("resuming at step 7") == log.count("Stopped") == 1

    assert 0 < train(run, settings | {"mesh.data": 4}).steps_taken < 20
    for key in ("loss", "val_loss", "val_tokens"):
        assert_close(*([record[key] for record in records(folder, key)] for folder in (run, alone)), 1e-4)
    assert [record["prompt"] for record in records(run, "sample")] == [AWKWARD] * 3


@pytest.mark.slow
def test_a_signal_to_one_saves_a_step_on_all_and_a_death_ends_all(tmp_path):
    arguments = ["--config.train.max_steps=100000", "--config.checkpoint.every=0", "--config.eval.every=0"]
    arguments += ["--config.mesh.fsdp=2", "--workdir", tmp_path, "--stopped-status", 75]
    compiled = tmp_path / "compiled"
    with contextlib.ExitStack() as stack:
        cache = {"JAX_COMPILATION_CACHE_DIR": str(compiled), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        first, second = ranks(stack, *arguments, env=cache)
        reach(first, 3)
        second.terminate()
        logs = [process.communicate(timeout=200) for process in (first, second)]
        assert [first.returncode, second.returncode] == [75, 75], logs
        assert logs[1][0] == ""
        assert f"cache in {compiled} is not used" in logs[0][1] and not list(compiled.glob("*"))
        (step,) = saved_steps(tmp_path / "checkpoints")
        assert step == records(tmp_path, "loss")[-1]["step"]

        first, second = ranks(stack, *arguments)
        reach(first, step + 3)
        second.kill()
        first.communicate(timeout=200)
        assert first.returncode not in (0, 75)
    assert oxjax.load_model(tmp_path).step == step


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.skipif(not Path("/run/sshd").exists(), reason="needs Debian's openssh-server, and the folder /run/sshd")
def test_over_ssh(tmp_path, calm):
    address, run = free_address(), tmp_path / ODD_NAME
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / name], check=True)
    passed = ("JAX_PLATFORMS", "XLA_FLAGS", "XDG_CACHE_HOME", "PYTHONPATH")
    variables = " ".join(f'"{name}={os.environ[name]}"' for name in passed if name in os.environ)
    (tmp_path / "server").write_text(
        f"ListenAddress {address}\nHostKey {tmp_path}/host\nAuthorizedKeysFile {tmp_path}/user.pub\nStrictModes no\n"
        f"PidFile none\nPasswordAuthentication no\nSetEnv {variables}\n"
    )
    (tmp_path / "client").write_text(
        f"HostName 127.0.0.1\nPort {address.partition(':')[2]}\nIdentityFile {tmp_path}/user\nLogLevel ERROR\n"
        f"UserKnownHostsFile {tmp_path}/known\nStrictHostKeyChecking accept-new\n"
    )
    (tmp_path / "hosts").write_bytes(b"\xef\xbb\xbfone\r\n\r\ntwo  # The same machine.\r\n")
    env = PROGRAM | {"OXJAX_SSH_CONFIG": str(tmp_path / "client"), "OXJAX_COORDINATOR": free_address()}
    arguments = [ROOT / "launch/ssh.sh", tmp_path / "hosts", *FLAGS, "--config.mesh.data=2", "--workdir", run]
    endless = ["--config.train.max_steps=100000", "--config.checkpoint.every=0", f"--config.sample.prompt={AWKWARD}"]
    with subprocess.Popen(["/usr/sbin/sshd", "-De", "-f", tmp_path / "server"], stderr=subprocess.PIPE) as server:
        try:
            assert b"listening" in server.stderr.readline()
            with running(*arguments, *endless, env=env) as launcher:
                reach(launcher, 12)
                launcher.terminate()
                _, log = launcher.communicate(timeout=200)
        finally:
            server.terminate()
    assert launcher.returncode == 0, log
    assert RunFolder(run).config().sample.prompt == AWKWARD
    assert RunFolder(run).latest().step == records(run, "loss")[-1]["step"]
    assert_close(*([record["loss"] for record in records(folder, "loss")[:12]] for folder in (run, calm)), 1e-5)
