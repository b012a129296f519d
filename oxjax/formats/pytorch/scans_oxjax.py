"""The recurrences of Mamba and of the delta rule, in chunks of L tokens. One token is a chunk of one.

Each takes a state or None, and returns its outputs and the last state. Decays and states are float32, and matrix
products have the type of the inputs. Axes: B batch, T time, C chunks, H heads, G groups, R ranks, N state size.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

DELTA_CHUNK = 64


def chunks(x: Tensor, size: int, fill: float = 0) -> Tensor:
    """[B T ...] to [B C L ...]"""
    if extra := -x.shape[1] % size:
        x = F.pad(x, (0, 0) * (x.ndim - 2) + (0, extra), value=fill)
    return x.unflatten(1, (-1, size))


def continues(documents: Tensor) -> Tensor:
    return documents == F.pad(documents, (1, 0))[:, :-1]


def carry(state: Tensor | None, kept: Tensor, written: Tensor) -> tuple[Tensor, Tensor]:
    """S ← kept ⊙ S + written, chunk by chunk. Gives the state that enters each chunk, and the last one."""
    states = [torch.zeros_like(written[:, 0], dtype=torch.float32) if state is None else state]
    for decay, new in zip(kept.unbind(1), written.unbind(1), strict=True):
        states.append(decay * states[-1] + new)
    return torch.stack(states[:-1], 1), states[-1]


def ssd(
    x: Tensor,  # [B T H R P]
    b: Tensor,  # [B T G R N], as is c.
    c: Tensor,
    log_decay: Tensor,  # [B T H], as are the two weights.
    now: Tensor,
    later: Tensor,
    documents: Tensor,
    state: Tensor | None,  # [B G H/G P N]
    chunk_size: int,
) -> tuple[Tensor, Tensor]:
    """The state-space dual form (arXiv 2405.21060), with a token's write weighed apart for itself and for later ones.

    Z_t = Σ_r x_tr b_trᵀ      y_tr = (exp(a_t) S_{t−1} + now_t Z_t) c_tr      S_t = exp(a_t) S_{t−1} + later_t Z_t
    """
    (_, length, groups, rank, _), dtype = b.shape, x.dtype
    size = min(max(1, chunk_size // rank), length)

    def by_head(v: Tensor) -> Tensor:
        """[B C G H/G L ...], where H/G is 1 for b and c."""
        return chunks(v, size).unflatten(3, (groups, -1)).movedim(2, 4)

    def ranks(v: Tensor, axis: int = -1) -> Tensor:
        return v.repeat_interleave(rank, axis) if rank > 1 else v

    x, b, c = (by_head(v).flatten(4, 5) for v in (x, b, c))
    total, now, later = by_head(log_decay).cumsum(-1), by_head(now), by_head(later)
    begun = chunks(~continues(documents), size).cumsum(-1)[:, :, None, None]
    diagonal = torch.eye(size, dtype=torch.bool, device=x.device)
    visible = (begun[..., :, None] == begun[..., None, :]).tril()
    # Exponents are masked before exp: above the diagonal they overflow, and inf · 0 is NaN in the gradient.
    decay = torch.where(visible, total[..., :, None] - total[..., None, :], -math.inf).exp()
    weights = decay * torch.where(diagonal, now[..., None, :], later[..., None, :])
    from_start, to_end = total.exp() * (begun == 0), decay[..., -1, :] * later

    written = (x * ranks(to_end)[..., None]).to(dtype).mT @ b
    entering, state = carry(state, from_start[..., -1, None, None], written)
    y = (ranks(ranks(weights), -2) * (c @ b.mT)).to(dtype) @ x
    y = y + ranks(from_start)[..., None] * (c @ entering.to(dtype).mT)
    return y.unflatten(4, (size, rank)).movedim(4, 2).flatten(3, 4).flatten(1, 2)[:, :length], state


def phase(step: Tensor, start: Tensor | None) -> Tensor:
    """The running sum of `step` [B T ...] modulo 1, as fine at the end of a long sequence as at its start."""
    coarse = (256 * step.detach()).round() / 256  # Sums of these are exact in float32.
    turns = coarse.frac().cumsum(1).frac() + (step - coarse).cumsum(1)
    return (turns if start is None else turns + start).frac()


def selective_scan(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, documents: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """h_t = exp(Δ_t A) ⊙ h_{t−1} + b_t (Δ_t x_t)ᵀ and y_t = h_tᵀ c_t (arXiv 2312.00752), with A and h as [N E].

    Each element of h has its own decay, so there is no matmul form. All chunks advance side by side instead, twice:
    from zero, to learn what each one writes, and then from the state that enters it.
    """
    length = x.shape[1]
    size = 1 << (length.bit_length() // 2)
    dt, u, b, c = (chunks(v.float(), size) for v in (dt, dt * x, b, c))
    kept = chunks(continues(documents), size, True)[..., None, None]
    steps = list(zip(*(v.unbind(2) for v in (dt[..., None, :], kept, u[..., None, :], b[..., None])), strict=True))

    def advance(h: Tensor, step: tuple[Tensor, ...]) -> Tensor:
        dt, kept, u, b = step
        return (dt * a).exp() * kept * h + b * u

    h = dt.new_zeros(())
    for step in steps:
        h = advance(h, step)
    h, state = carry(state, (dt.sum(2)[..., None, :] * a).exp() * kept.all(2), h)
    outputs = []
    for step, read in zip(steps, c.unbind(2), strict=True):
        h = advance(h, step)
        outputs.append((h * read[..., None]).sum(-2))
    return torch.stack(outputs, 2).flatten(1, 2)[:, :length], state


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, b: Tensor, documents: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """S̄ = diag(exp g_t) S_{t−1}, S_t = S̄ + k_t (v_t − S̄ᵀ(b_t ⊙ k_t))ᵀ and o_t = S_tᵀ q_t (arXiv 2605.22791).

    Inputs are [B T H K]. A chunk's writes U solve (I + A) U = V − (b ⊙ k ⊙ decay from the start) S, where A_ij is
    what token i erases of token j's write.
    """
    length, dtype = q.shape[1], v.dtype
    size = min(DELTA_CHUNK, 1 << (length - 1).bit_length())
    decay = chunks(g.exp() * continues(documents)[..., None, None], size, 1).transpose(2, 3)
    q, k, v, erased = (chunks(x, size).transpose(2, 3) for x in (q, k, v, b * k))  # [B C H L K]
    (scores, a), from_start, to_end = _decayed_products(torch.stack([q, erased]), k, decay)

    both = torch.cat([v.float(), erased * from_start], -1)
    solved = torch.linalg.solve_triangular(a.float(), both, upper=False, unitriangular=True)
    fresh, erasing = solved.split([v.shape[-1], k.shape[-1]], -1)
    parts = fresh, erasing.to(dtype), (k * to_end).to(dtype).mT, from_start[..., -1, :, None]
    state = solved.new_zeros(len(q), q.shape[2], k.shape[-1], v.shape[-1]) if state is None else state
    entering, writes = [], []
    for new, erase, keys, kept in zip(*(part.unbind(1) for part in parts), strict=True):
        entering.append(state.to(dtype))
        writes.append((new - erase @ entering[-1]).to(dtype))
        state = kept * state + keys @ writes[-1]
    o = (q * from_start).to(dtype) @ torch.stack(entering, 1) + scores @ torch.stack(writes, 1)
    return o.transpose(2, 3).flatten(1, 2)[:, :length], state


def _decayed_products(x: Tensor, k: Tensor, decay: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Σ_c x_ic k_jc Π_{j<t≤i} decay_tc for j ≤ i, each token's decay from the chunk's start, and that to its end.

    Dividing two running products would overflow. So blocks of tokens are joined in pairs, and the decay between a
    token of each is split at their border into two factors of at most 1.
    """
    blocks, since, until, half = (x * k).sum(-1)[..., None, None], decay, torch.ones_like(decay), 1
    while half < k.shape[-2]:
        (_, x2), (k1, _), (since1, since2), (until1, until2) = (
            v.unflatten(-2, (-1, 2, half)).unbind(-3) for v in (x, k, since, until)
        )
        rows, columns = (x2 * since2).to(k.dtype), (k1 * until1).to(k.dtype)
        # Batches of tiny matrix products are slow.
        across = rows @ columns.mT if half > 4 else (rows[..., None, :] * columns[..., None, :, :]).sum(-1)
        first, second = blocks.unflatten(-3, (-1, 2)).unbind(-3)
        blocks = torch.cat([F.pad(first, (0, half)), torch.cat([across, second], -1)], -2)
        since = torch.cat([since1, since2 * since1[..., -1:, :]], -2).flatten(-3, -2)
        until = torch.cat([until1 * since2[..., -1:, :], until2], -2).flatten(-3, -2)
        half *= 2
    return blocks.squeeze(-3).to(k.dtype), since, until
