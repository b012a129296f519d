"""The interpreter catches what the other tests rely on it to catch, and copes with a whole program."""

import dataclasses

import jax
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas.attention import mosaic, mosaic_forward
from kernels_pallas.dispatch import select
from kernels_pallas.mosaic import target
from kernels_pallas.ssd import mosaic_forward as ssd_forward
from tests.kernels.mosaic_helpers import TOLERANCE, assert_all_close, documents, needs_mosaic, normal, run_module

X, IDS = normal(0, 1, 192, 1, 64), documents(192, [70])


# `__wrapped__` goes round jit's cache, which must neither hide a patched kernel nor keep it.
def attend():
    reach = mosaic._reach(IDS, None)
    return jax.block_until_ready(mosaic_forward.forward.__wrapped__(X, X, X, reach, 0.125, True))


def scan():
    decays, state = np.tanh(normal(2, 1, 1, 3, 6, 64)), normal(1, 1, 1, 64, 64)
    decays[..., -1, :] = 0
    return jax.block_until_ready(ssd_forward.forward.__wrapped__(X, decays, X, X, state, True))


@needs_mosaic
@pytest.mark.parametrize(
    ("run", "removed"),
    [(attend, "barrier_wait"), (attend, "commit_smem"), (scan, "barrier_wait"), (scan, "wait_smem_to_gmem")],
)
def test_missing_synchronisation_is_caught(run, removed, monkeypatch):
    monkeypatch.setattr(plgpu, removed, lambda *args, **kwargs: None)
    # Before jax 0.12 a race does not stop the kernel, so the check on unawaited copies fails first.
    with pytest.raises(Exception, match=r"RACE DETECTED|no threads observed phase|Not all copy_smem_to_gmem"):
        run()


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="interpreting wgmma from registers needs jax 0.12")
def test_the_plain_product_stands_for_wgmma(monkeypatch):
    want = scan()
    monkeypatch.setattr(target, "INTERPRETER", dataclasses.replace(target.INTERPRETER, product="wgmma"))
    assert_all_close(["y", "final_state", "states"], scan(), want, TOLERANCE["float32"])


@needs_mosaic
def test_with_no_room_for_a_second_buffer_one_serves_and_with_none_it_is_refused(monkeypatch):
    want, room = scan(), dataclasses.replace(target.INTERPRETER, shared_bytes=6 * 64 * 64 * 4)
    monkeypatch.setattr(target, "INTERPRETER", room)
    assert_all_close(["y", "final_state", "states"], scan(), want, 0)
    monkeypatch.setattr(target, "INTERPRETER", dataclasses.replace(room, shared_bytes=5 * 64 * 64 * 4))
    with pytest.raises(Exception, match="lacks 2,048 bytes of shared memory"):
        scan()


@needs_mosaic
@pytest.mark.slow
@pytest.mark.exhaustive
def test_in_a_sharded_program():
    run_module("tests.kernels.mosaic_program", "interpret", timeout=300)


def test_an_older_jax_is_refused(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 1))
    with pytest.raises(ValueError, match=r"need jax 0\.11\.2"):
        select("attention", "pallas_interpret")
