"""Implementations of attention that go wrong in each way that a kernel can."""

import importlib
import os
import random
import time

import jax
import numpy as np

from kernels_pallas.attention.chunked import attention as sound
from kernels_pallas.attention.reference import attention as reference

MODULE = importlib.import_module("kernels_pallas.attention")  # In the package, the function has that name.


def aborts(*args):
    os.abort()


def hangs(*args):
    time.sleep(3600)


def refuses(*args):
    raise ValueError("it takes only heads of 64")


def forgets_documents(q, k, v, segment_ids, *rest):
    return sound(q, k, v, 0 * segment_ids, *rest)


def drops_a_gradient(q, k, *rest):
    return sound(q, jax.lax.stop_gradient(k), *rest)


def races(q, *rest):
    """Well within the tolerance, and never the same twice."""
    noise = jax.pure_callback(lambda: np.float32(1e-4 * random.random()), jax.ShapeDtypeStruct((), "float32"))
    return sound(q, *rest) + noise


FAULTY = {f.__name__: f for f in (refuses, aborts, hangs, forgets_documents, drops_a_gradient)} | {"pallas": races}


def select(operation, implementation, name=None):
    attend = (FAULTY | {"sound": sound, "chunked": sound, "reference": reference})[implementation]

    def fused(packed, v, norms, positions, segment_ids, packing, window):
        return attend(*packing.unpack(packed, v, norms, positions), segment_ids, packing.size**-0.5, window)

    return fused if name == "qkv_attention" else attend


def install(*_):
    """In a child, before its first trial."""
    MODULE.select = select
