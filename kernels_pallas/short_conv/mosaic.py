"""The short convolution on GPUs, in one pass over memory each way.

A warpgroup takes one head, a few rows of the batch and 16 tokens. It loads their neighbours too, and in the backward
pass repeats the neighbours' arithmetic, so that no two blocks share anything.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from kernels_pallas.mosaic import strips
from kernels_pallas.mosaic.copies import store_directly, tokens
from kernels_pallas.mosaic.launch import check_shapes, launch
from kernels_pallas.mosaic.tiles import BLOCK, Ref, pad
from kernels_pallas.short_conv.reference import EPS, with_length

RUN = 16
MAX_TAPS = 8  # A run and its neighbours stay in registers.


def short_conv(
    x: Float[Array, "B T H K"],
    taps: Float[Array, "W H K"],
    bias: Float[Array, "H K"],
    positions: Int[Array, "B T"],
    *,
    length: float | None,
    interpret: bool,
) -> Float[Array, "B T H K"]:
    (batch, count, heads, size), channels = x.shape, bias.size
    sizes = dict(zip("BTHKW", (*x.shape, len(taps)), strict=True))
    check_shapes(sizes, taps=(taps, "WHK"), bias=(bias, "HK"), positions=(positions, "BT"))
    if len(taps) > MAX_TAPS:
        raise ValueError(f"The Pallas convolution takes at most {MAX_TAPS} taps, not {len(taps)}")
    positions = jnp.minimum(positions, jnp.arange(count))  # Nothing comes before a row.
    whole_heads = length is not None and size in (BLOCK, 2 * BLOCK)
    weights = pad(jnp.concatenate([taps[::-1], bias[None]]).astype(jnp.float32).reshape(-1, channels), 1)
    x, positions = (pad(pad(v, 0, to=strips.ROWS), 1, to=RUN) for v in (x.reshape(batch, count, channels), positions))
    shape = Shape(size, length, interpret) if whole_heads else Shape(BLOCK, None, interpret)
    y = _convolve(pad(x, 2), weights, positions, shape)[:batch, :count, :channels].reshape(batch, count, heads, size)
    return y if whole_heads else with_length(y.astype(jnp.float32), length).astype(y.dtype)


class Shape(NamedTuple):
    width: int  # Of a block's channels.
    length: float | None
    interpret: bool

    def grid(self, x: Array) -> dict[str, int]:
        rows = 2 * strips.ROWS if x.shape[0] % (2 * strips.ROWS) == 0 and self.width == BLOCK else strips.ROWS
        return {"rows": x.shape[0] // rows, "run": x.shape[1] // RUN, "head": x.shape[2] // self.width}


class Block:
    """A warpgroup's view of the inputs. Its tokens count from the start of its run, and may lie outside that."""

    def __init__(self, point: list[Array], x: Ref, weights: Ref, positions: Ref, shape: Shape, after: int) -> None:
        self.strip = x.shape[0] // shape.grid(x)["rows"], shape.width
        self.rows, self.channels = tokens(point[0], self.strip[0]), tokens(point[2], shape.width)
        self.first, self.count = point[1] * RUN, x.shape[1]
        *self.taps, self.bias = (
            strips.load_per_column(weights.at[i, self.channels], self.strip) for i in range(weights.shape[0])
        )
        self.x = {t: strips.load(self.at(x, t)) for t in range(1 - len(self.taps), RUN + after)}
        self.positions = [strips.load_per_row(self.at(positions, t), self.strip) for t in range(RUN + after)]

    def at(self, ref: Ref, t: int) -> Ref:
        """Beyond the ends of the row, its nearest token."""
        return ref.at[(self.rows, jnp.clip(self.first + t, 0, self.count - 1), self.channels)[: len(ref.shape)]]

    def if_reaching(self, t: int, lag: int, value: Array) -> Array:
        return jnp.where(self.positions[t] >= lag, value, 0.0) if lag else value

    def seen_by(self, t: int) -> list[Array]:
        return [self.if_reaching(t, lag, self.x[t - lag].astype(jnp.float32)) for lag in range(len(self.taps))]

    def activate(self, t: int) -> tuple[Array, Array]:
        """SiLU's output and its sigmoid. Dividing takes many instructions, and rsqrt one."""
        total = sum((tap * x for tap, x in zip(self.taps, self.seen_by(t), strict=True)), self.bias)
        sigmoid = jnp.square(lax.rsqrt(1 + jnp.exp(-total)))
        return total * sigmoid, sigmoid

    def inverse_length(self, y: Array) -> Array:
        return strips.per_row(lax.rsqrt(jnp.square(y).sum(axis=1) + EPS), self.strip)


@functools.partial(jax.jit, static_argnames="shape")
def forward(x: Array, weights: Array, positions: Array, shape: Shape) -> Array:
    def kernel(point: list[Array], x: Ref, weights: Ref, positions: Ref, out: Ref) -> None:
        block = Block(point, x, weights, positions, shape, after=0)
        for t in range(RUN):
            y, _ = block.activate(t)
            store_directly(
                y if shape.length is None else y * (shape.length * block.inverse_length(y)), block.at(out, t)
            )

    inputs = x, weights, positions
    return launch("short_conv_forward", kernel, inputs, outputs=[x], grid=shape.grid(x), interpret=shape.interpret)[0]


@functools.partial(jax.jit, static_argnames="shape")
def backward(x: Array, weights: Array, positions: Array, dy: Array, shape: Shape) -> Sequence[Array | None]:
    size, grid = len(weights) - 1, shape.grid(x)

    def kernel(point: list[Array], x: Ref, weights: Ref, positions: Ref, dy: Ref, dx: Ref, d_weights: Ref) -> None:
        block = Block(point, x, weights, positions, shape, after=size - 1)
        cotangents = [strips.load(block.at(dy, t)) for t in range(RUN + size - 1)]
        d_totals, sums = [], [strips.zeros(block.strip)] * (size + 1)
        for t, cotangent in enumerate(cotangents):
            (y, sigmoid), d = block.activate(t), cotangent.astype(jnp.float32)
            if shape.length is not None:
                r = block.inverse_length(y)
                d = shape.length * r * (d - y * (r * r * strips.per_row((d * y).sum(axis=1), block.strip)))
            d *= sigmoid + y * (1 - sigmoid)
            if t < RUN:
                sums = [*map(jnp.add, sums, [*(d * x for x in block.seen_by(t)), d])]
            d_totals.append(d if t < RUN else d * (block.first + t < block.count).astype(jnp.float32))
            if (s := t + 1 - size) >= 0:  # Every token that sees s is done.
                terms = [tap * block.if_reaching(s + lag, lag, d_totals[s + lag]) for lag, tap in enumerate(block.taps)]
                store_directly(sum(terms[1:], terms[0]), block.at(dx, s))
        for i, total in enumerate(sums):
            store_directly(total.sum(axis=0), d_weights.at[point[0], point[1], i, block.channels])

    by_block = jax.ShapeDtypeStruct((grid["rows"], grid["run"], *weights.shape), jnp.float32)
    inputs = x, weights, positions, dy
    dx, d_weights = launch(
        "short_conv_backward", kernel, inputs, outputs=[x, by_block], grid=grid, interpret=shape.interpret
    )
    return dx, d_weights.sum((0, 1)), None


_convolve = jax.custom_vjp(forward, nondiff_argnums=(3,))
_convolve.defvjp(lambda *args: (forward(*args), args[:3]), lambda shape, saved, dy: backward(*saved, dy, shape))
