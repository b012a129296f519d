"""The state-space dual scan (arXiv 2405.21060) on GPUs, in chunks of L = 64 tokens.

With S the state that enters a chunk and G_i the sum of the log-decays of i's document in the chunk, up to i:

    y_i = Σ_j E_ij (c_i·b_j) x_j + e_i S c_i        E_ij = [j ≤ i and seg_j = seg_i] exp(G_i − G_j)
    S'  = e_L S + Σ_j E_Lj x_j b_jᵀ                 e_i  = [i's document began before the chunk] exp(G_i)

The vectors G, e and E_L· are formed here, and JAX differentiates them. The kernels do everything that is a matrix.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.mosaic.launch import check_operands, check_shapes
from kernels_pallas.mosaic.tiles import BLOCK, pad
from kernels_pallas.ssd.mosaic_backward import backward
from kernels_pallas.ssd.mosaic_forward import Decays, forward

MAX_STATE_SIZE = 128  # The state stays in registers.
_LEAST_LOG_DECAY = -104.0  # Its exponential is zero in float32. Anything lower would only cost G its precision.


def ssd(
    x: Float[Array, "B T H P"],
    log_decay: Float[Array, "B T H"],
    b: Float[Array, "B T G N"],
    c: Float[Array, "B T G N"],
    segment_ids: Int[Array, "B T"],
    state: Float[Array, "B H P N"],
    *,
    interpret: bool,
) -> tuple[Float[Array, "B T H P"], Float[Array, "B H P N"]]:
    check_operands("SSD", interpret, x=x, b=b, c=c)
    (batch, length, heads, head_size), (groups, state_size) = x.shape, b.shape[2:]
    check_shapes(
        dict(zip("BTHPGN", (*x.shape, groups, state_size), strict=True)),
        log_decay=(log_decay, "BTH"),
        b=(b, "BTGN"),
        c=(c, "BTGN"),
        segment_ids=(segment_ids, "BT"),
        state=(state, "BHPN"),
    )
    if heads % groups:
        raise ValueError(f"The {groups} groups must divide the {heads} heads")
    if state_size > MAX_STATE_SIZE:
        raise ValueError(f"The Pallas SSD kernel takes a state size of at most {MAX_STATE_SIZE}, not {state_size}")

    # The state passes unchanged through tokens that are all zeros and continue the last document.
    x, b, c, state = pad(x, 1, 3), pad(b, 1, 3), pad(c, 1, 3), pad(state.astype(jnp.float32), 2, 3)
    segment_ids = pad(segment_ids.astype(jnp.int32), 1, mode="edge")
    decays = _decays(pad(log_decay.astype(jnp.float32), 1), segment_ids)
    # The rows of a state never mix, so a wide head is several heads of size BLOCK with the same decays.
    parts = x.shape[3] // BLOCK
    y, final = _scan(
        x.reshape(batch, -1, heads * parts, BLOCK),
        jnp.repeat(decays, parts, axis=1),
        b,
        c,
        state.reshape(batch, heads * parts, BLOCK, -1),
        interpret,
    )
    return y.reshape(x.shape)[:, :length, :, :head_size], final.reshape(state.shape)[..., :head_size, :state_size]


def _decays(log_decay: Float[Array, "B T H"], segment_ids: Int[Array, "B T"]) -> Float[Array, "B H chunks 6 L"]:
    batch, _, heads = log_decay.shape
    a = jnp.maximum(log_decay, _LEAST_LOG_DECAY).reshape(batch, -1, BLOCK, heads)
    ids = segment_ids.reshape(batch, -1, BLOCK)
    previous = jnp.concatenate([segment_ids[:, :1], segment_ids[:, :-1]], axis=1).reshape(ids.shape)
    a = jnp.where((ids == previous)[..., None], a, 0)  # A document's first token has no state to decay.
    same, up_to = ids[..., :, None] == ids[..., None, :], jnp.tri(BLOCK, dtype=bool)

    # Masked sums rather than differences of one running sum: no rounding error crosses from one document to another.
    def sum_where(mask: Array) -> Array:
        return jnp.einsum("BCIJ,BCJH->BHCI", mask.astype(a.dtype), a, precision="highest")

    total = sum_where(same & up_to)
    incoming = jnp.where((ids == previous[..., :1])[:, None], jnp.exp(total), 0)
    outgoing = jnp.where((ids == ids[..., -1:])[:, None], jnp.exp(sum_where(same & ~up_to)), 0)
    through = jnp.broadcast_to(incoming[..., -1:], incoming.shape)
    document = jnp.broadcast_to(same.argmax(-1)[:, None].astype(a.dtype), total.shape)
    return jnp.stack(Decays(total, total, incoming, outgoing, through, document), axis=3)


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def _scan(x: Array, decays: Array, b: Array, c: Array, state: Array, interpret: bool) -> tuple[Array, Array]:
    return forward(x, decays, b, c, state, interpret)[:2]


def _forward_rule(
    x: Array, decays: Array, b: Array, c: Array, state: Array, interpret: bool
) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
    y, final, states = forward(x, decays, b, c, state, interpret)
    return (y, final), (x, decays, b, c, states)


def _backward_rule(interpret: bool, saved: tuple[Array, ...], cotangents: tuple[Array, Array]) -> tuple[Array, ...]:
    x, decays, b, c, states = saved
    return backward(x, decays, b, c, states, *cotangents, interpret)


_scan.defvjp(_forward_rule, _backward_rule)
