"""Inputs and comparisons for the tests of the Mosaic GPU kernels."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.dispatch import OLDEST_JAX
from tests.helpers import assert_close

needs_mosaic = pytest.mark.skipif(jax.__version_info__ < OLDEST_JAX, reason="Mosaic GPU kernels need jax 0.11.2")

# On max|kernel − reference| / max|reference|. The 16-bit ones are four roundings' worth.
TOLERANCE = {"float32": 1e-5, "bfloat16": 2**-6, "float16": 2**-9}


def normal(seed, *shape, dtype="float32"):
    return np.random.default_rng(seed).normal(size=shape).astype(jnp.dtype(dtype))


def documents(length, *starts_of_each_row):
    return np.array([np.isin(np.arange(length), starts).cumsum() for starts in starts_of_each_row], np.int32)


def with_gradients(function):
    """Turns `function(segment_ids, *inputs)` into `(segment_ids, inputs, cotangents) -> [*outputs, *gradients]`."""

    @jax.jit
    def both(segment_ids, inputs, cotangents):
        outputs, backward = jax.vjp(lambda *inputs: function(segment_ids, *inputs), *inputs)
        return jax.tree.leaves((outputs, backward(cotangents)))

    return both


def assert_all_close(names, got, want, tolerance):
    assert [x.dtype for x in got] == [x.dtype for x in want]
    assert_close(*(dict(zip(names, side, strict=True)) for side in (got, want)), tolerance)


def assert_kernel_equals_reference(case, ids=None, tolerance=None, **changes):
    """On the case's random inputs, with `ids` and the arrays in `changes` in place of its own."""
    drawn_ids, arrays, cotangents = case.inputs
    inputs = drawn_ids if ids is None else ids, arrays | changes
    got = case.program("pallas_interpret", *inputs, cotangents)
    want = case.program("reference", *jax.tree.map(_widened, (*inputs, cotangents)))
    assert_close(got, want, tolerance or TOLERANCE[case.dtype])


def _widened(x):
    return x.astype(np.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x


def run_module(name, *args, timeout):
    """For what needs devices of its own, or can hang or abort. Returns what the module printed."""
    code = f"import jax, runpy; jax.config.update('jax_platforms', 'cpu'); runpy.run_module({name!r}, {{}}, '__main__')"
    command = [sys.executable, "-c", code, *args]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=timeout)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout
