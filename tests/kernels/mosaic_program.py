"""Both kernels as a trainer calls them: in a layer that is sharded, rematerialised, scanned and differentiated.

`interpret` compares the gradient with the references' on four CPU devices. `compile` prints what the compiled program
holds on one and on eight H100s.
"""

import json
import re
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kernels_pallas import aot
from kernels_pallas.attention import mosaic as mosaic_attention
from kernels_pallas.attention import reference as reference_attention
from kernels_pallas.ssd import mosaic as mosaic_ssd
from kernels_pallas.ssd import reference as reference_ssd
from tests.kernels.mosaic_helpers import TOLERANCE, assert_all_close, documents, normal

AXES = "batch", "head"  # The kernels' grids have these axes too, and must not confuse them with the mesh's.
ACTIVATIONS, IDS = PartitionSpec("batch", None, "head"), PartitionSpec("batch")


def gradient(attention, ssd):
    @jax.checkpoint
    @partial(jax.shard_map, in_specs=(ACTIVATIONS, IDS), out_specs=ACTIVATIONS, check_vma=False)
    def layer(x, ids):
        x = jnp.tanh(attention(x, x, x, ids, 0.125))
        state = jnp.zeros((len(x), x.shape[2], x.shape[3], x.shape[3]))
        return jnp.tanh(ssd(x, -jnp.square(x[..., 0].astype(jnp.float32)), x, x, ids, state)[0] / 16)

    def loss(x, ids):
        return jax.lax.scan(lambda x, _: (x + layer(x, ids), None), x, length=2)[0].sum()

    return jax.jit(jax.grad(loss))


def kernel_gradient(interpret):
    return gradient(*(partial(f, interpret=interpret) for f in (mosaic_attention.attention, mosaic_ssd.ssd)))


def interpret():
    jax.config.update("jax_num_cpu_devices", 4)
    x, ids = normal(0, 2, 64, 2, 64), documents(64, [9], [40])
    with jax.set_mesh(Mesh(np.reshape(jax.devices(), (2, 2)), AXES)):
        want = gradient(reference_attention.attention, reference_ssd.ssd)(x, ids)
        assert_all_close(["dx"], [kernel_gradient(interpret=True)(x, ids)], [want], TOLERANCE["float32"])


def compile_for_h100s():
    found = []
    for shape in (1, 1), (4, 2):
        mesh = Mesh(np.reshape(aot.devices("h100", shape[0] * shape[1]), shape), AXES)
        x = jax.ShapeDtypeStruct((8, 512, 6, 64), "bfloat16", sharding=NamedSharding(mesh, ACTIVATIONS))
        ids = jax.ShapeDtypeStruct((8, 512), "int32", sharding=NamedSharding(mesh, IDS))
        with jax.set_mesh(mesh):
            compiled = kernel_gradient(interpret=False).lower(x, ids).compile()
        gathers = re.findall(r" all-gather(?:-start)?\(", compiled.as_text())
        found.append({"kernels": sorted(aot.kernel_names(compiled)), "gathers": len(gathers)})
    print(json.dumps(found))


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_for_h100s}[sys.argv[1]]()
