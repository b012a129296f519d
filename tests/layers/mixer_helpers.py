import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from kernels_pallas.dispatch import FAMILIES
from oxjax.model.cache import Context
from oxjax.model.registry import create
from tests.helpers import assert_close


def apply_mixer(cfg, params, x, segment_ids, kernels="chunked", cursor=None, cache=None):
    """Runs the first mixer of `cfg` alone. Gives its output, and the cursor and cache to continue from."""
    ctx = Context.of(segment_ids, cursor, tuple((name, kernels) for name in FAMILIES))
    y, ctx, cache = create(cfg, cfg.blocks[0][0]).apply({"params": unflatten_dict(params, sep=".")}, x, ctx, cache)
    return y, ctx.after, cache


run_mixer = jax.jit(apply_mixer, static_argnums=(0, 4))


def in_pieces(cfg, params, x, segment_ids, size):
    """Feeds `size` tokens at a time through the decoding state."""
    cache = create(cfg, cfg.blocks[0][0], parent=None).init_cache(len(x), x.shape[1], x.dtype)
    cursor, ys = Context.of(segment_ids).before, []
    for t in range(0, x.shape[1], size):
        piece = x[:, t : t + size], segment_ids[:, t : t + size]
        y, cursor, cache = run_mixer(cfg, params, *piece, "chunked", cursor, cache)
        ys.append(y)
    return np.concatenate(ys, axis=1)


def assert_matches_upstream(cfg, vectors):
    """Outputs, gradients, packed outputs and token-by-token decoding, against one `layer_*` file."""
    params, x = vectors.under("param."), vectors["in.x"]
    packing = vectors["in.segment_ids"] + 1  # The files number documents from 0, which here is padding.
    whole = np.ones_like(packing)

    @jax.jit
    def both_passes(params, x, ids, dy):
        y, pull = jax.vjp(lambda params, x: apply_mixer(cfg, params, x, ids)[0], params, x)
        return y, *pull(dy)

    y, d_params, dx = both_passes(params, x, whole, vectors["cot.y"])
    assert_close(y, vectors["out.y"], 2e-5)
    assert_close(d_params | {"x": dx}, vectors.under("grad."), 1e-4)
    assert_close(both_passes(params, x, packing, vectors["cot.y"])[0], vectors["out.y_packed"], 2e-5)
    assert_close(in_pieces(cfg, params, x, whole, 1), vectors["out.y"], 2e-5)
