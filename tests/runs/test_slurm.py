"""`launch/slurm.sh` under a real Slurm of one node, which the test starts on loopback."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import time

import pytest

from oxjax.files import saved_steps
from tests.helpers import ROOT, assert_close, records
from tests.runs.helpers import FLAGS, ODD_NAME, PROGRAM, free_port, train

pytestmark = [
    pytest.mark.slow,
    pytest.mark.exhaustive,
    pytest.mark.skipif(not shutil.which("slurmd"), reason="needs Debian's slurm-wlm"),
]


def wait_for(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.fixture
def slurm(tmp_path):
    host, user = socket.gethostname().partition(".")[0], getpass.getuser()
    (tmp_path / "slurm.conf").write_text(
        f"""ClusterName=test
        SlurmctldHost={host}(127.0.0.1)
        SlurmctldPort={free_port()}
        SlurmdPort={free_port()}
        CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
        SlurmUser={user}
        SlurmdUser={user}
        AuthType=auth/none
        CredType=cred/none
        AuthInfo=cred_expire=5
        ProctrackType=proctrack/linuxproc
        SelectType=select/cons_tres
        SlurmdParameters=config_overrides
        SchedulerParameters=sched_interval=1
        PreemptType=preempt/partition_prio
        PreemptMode=REQUEUE
        StateSaveLocation={tmp_path}/state
        SlurmdSpoolDir={tmp_path}/spool
        SlurmctldPidFile={tmp_path}/slurmctld.pid
        SlurmdPidFile={tmp_path}/slurmd.pid
        NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
        SelectTypeParameters=CR_CPU_Memory
        DefMemPerCPU=500
        PartitionName=spot Nodes={host} Default=YES PriorityTier=1
        PartitionName=urgent Nodes={host} PriorityTier=2
        """
    )
    env = os.environ | PROGRAM | {"SLURM_CONF": str(tmp_path / "slurm.conf")}

    def call(*command):
        return subprocess.run(list(map(str, command)), env=env, cwd=ROOT, capture_output=True, text=True).stdout.strip()

    with contextlib.ExitStack() as stack:
        for daemon in ("slurmctld", "slurmd"):
            process = stack.enter_context(subprocess.Popen([daemon, "-D"], env=env))
            stack.callback(process.terminate)
        wait_for(lambda: "idle" in call("sinfo", "-h", "-o", "%T"), 60)
        try:
            yield call
        finally:
            call("scancel", "--user", user)
            wait_for(lambda: not call("squeue", "-h"), 60)


@pytest.mark.parametrize(
    ("flags", "granted"), [([], "cpu=2,mem=8000M"), (["--oversubscribe", "-c", 1, "--mem", 900], "cpu=1,mem=900M")]
)
def test_a_job_gets_its_nodes_cpus_and_memory_unless_it_asks_for_less(slurm, tmp_path, flags, granted):
    (program := tmp_path / "program").write_text('#!/bin/sh\nscontrol show step "$SLURM_JOB_ID.0"\n')
    program.chmod(0o755)
    log = tmp_path / "job.log"
    slurm("sbatch", "--wait", f"--export=ALL,OXJAX={program}", "-o", log, *flags, "launch/slurm.sh", "nano")
    assert f"TRES={granted}" in log.read_text()


def test_a_job_is_requeued_at_a_preemption_and_at_its_warning(slurm, tmp_path):
    run, log = tmp_path / ODD_NAME, tmp_path / "job.log"
    flags = ["--config.mesh.data=2", "--config.train.max_steps=100000", "--config.checkpoint.every=0"]
    flags += ["--config.eval.every=0", "--workdir", run, "--resume", "never"]
    job = slurm("sbatch", "--parsable", "--ntasks-per-node=2", "-o", log, "launch/slurm.sh", *FLAGS, *flags)

    def count(words):
        return log.read_text().count(words) if log.exists() else 0

    def trains(start):
        assert slurm("squeue", "-h", "-j", job), log.read_text()
        return count("Compiling") == start and " left" in log.read_text().rpartition("Compiling")[2]

    wait_for(lambda: trains(1))
    slurm("sbatch", "-p", "urgent", "-n", 2, "-o", os.devnull, "--wrap", "true")
    wait_for(lambda: trains(2))
    slurm("scancel", "--signal=TERM", job)  # What `--signal` sends as the time runs out.
    wait_for(lambda: trains(3))
    slurm("scancel", job)
    wait_for(lambda: not slurm("squeue", "-h"))

    assert (count("Stopped"), count("resuming at"), count("PREEMPTION") > 0) == (3, 2, True), log.read_text()
    losses = [record["loss"] for record in records(run, "loss")]
    assert len(losses) == saved_steps(run / "checkpoints")[-1]
    constant = {"train.max_steps": len(losses), "schedule.name": "constant", "checkpoint.every": 0, "eval.every": 0}
    assert_close(
        losses, [record["loss"] for record in records(train(tmp_path / "one", constant).workdir, "loss")], 1e-3
    )
