"""cuDNN's flash attention. It takes no segment ids, so the documents reach it as a mask of T × T for each sequence."""

import jax
from jaxtyping import Array, Float, Int


def attention(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T G K"],
    v: Float[Array, "B T G V"],
    segment_ids: Int[Array, "B T"],
    scale: float,
    window: int | None = None,
) -> Float[Array, "B T H V"]:
    if q.dtype.itemsize != 2 or k.shape != v.shape:
        raise ValueError(
            f"cuDNN needs 16-bit keys and values of one size, not {q.dtype} of {k.shape[-1]} and {v.shape[-1]}"
        )
    same = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    reach = (window - 1, 0) if window else None
    return jax.nn.dot_product_attention(
        q, k, v, mask=same, scale=scale, is_causal=True, local_window_size=reach, implementation="cudnn"
    )
