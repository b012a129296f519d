"""The short convolution on GPUs, in one pass over memory each way.

A warpgroup takes one head of up to 16 sequences through a run of tokens, with a sliding window of inputs in registers.
Each step loads the next step's inputs before its own arithmetic. A run also loads its neighbours, and in the backward
pass repeats their arithmetic, so that no two blocks share anything.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kernels_pallas.mosaic import strips
from kernels_pallas.mosaic.copies import store_directly, tokens
from kernels_pallas.mosaic.launch import check_shapes, launch
from kernels_pallas.mosaic.tiles import BLOCK, Ref, pad, sigmoid
from kernels_pallas.short_conv.reference import EPS, with_lengths

RUN = 32
MAX_TAPS = 8  # The window, the taps and their gradients stay in registers.


def short_conv(
    x: Float[Array, "B T H K"],
    taps: Float[Array, "W H K"],
    bias: Float[Array, "H K"] | None,
    positions: Int[Array, "B T"],
    *,
    lengths: tuple[float | None, ...],
    interpret: bool,
) -> Float[Array, "B T H K"]:
    (batch, count, heads, size), channels = x.shape, taps[0].size
    sizes = dict(zip("BTHKW", (*x.shape, len(taps)), strict=True))
    check_shapes(sizes, taps=(taps, "WHK"), bias=(taps[0] if bias is None else bias, "HK"), positions=(positions, "BT"))
    if len(taps) > MAX_TAPS:
        raise ValueError(f"The Pallas convolution takes at most {MAX_TAPS} taps, not {len(taps)}")
    positions = jnp.minimum(positions, jnp.arange(count))  # Nothing comes before a sequence.
    weights = taps[::-1] if bias is None else jnp.concatenate([taps[::-1], bias[None]])
    weights = pad(weights.astype(jnp.float32).reshape(-1, channels), 1)
    x, positions = (pad(pad(v, 0, to=strips.ROWS), 1, to=RUN) for v in (x.reshape(batch, count, channels), positions))

    part = size // len(lengths)
    scales_inside = any(lengths) and part in (BLOCK, 2 * BLOCK)
    settings = Settings(len(taps), part if scales_inside else BLOCK, lengths if scales_inside else (None,), interpret)
    y = _convolve(pad(x, 2), weights, positions, settings)[:batch, :count, :channels].reshape(batch, count, heads, size)
    return y if scales_inside else with_lengths(y.astype(jnp.float32), lengths).astype(y.dtype)


class Settings(NamedTuple):
    taps: int
    width: int  # Of a block's channels.
    lengths: tuple[float | None, ...]  # Of consecutive blocks of channels, in a cycle.
    interpret: bool
    window_size: int = 32  # The most values of the window for one thread, which decides how many registers it needs.

    def strip(self, x: Array) -> tuple[int, int]:
        """Returns the shape of the tallest strip that divides the batch, and fits in the registers."""
        fitting = (n for n in (16, 8) if x.shape[0] % n == 0 and n * self.width * self.taps <= 128 * self.window_size)
        return next(fitting, strips.ROWS), self.width

    def grid(self, x: Array) -> dict[str, int]:
        return {"rows": x.shape[0] // self.strip(x)[0], "run": x.shape[1] // RUN, "head": x.shape[2] // self.width}


class Block:
    """A warpgroup's view of the inputs. Its tokens count from the start of its run, and may lie outside that."""

    def __init__(self, point: list[Array], x: Ref, weights: Ref, positions: Ref, settings: Settings) -> None:
        self.x, self.weights, self.positions, self.settings = x, weights, positions, settings
        self.strip, self.first, self.count = settings.strip(x), point[1] * RUN, x.shape[1]
        self.rows, self.channels = tokens(point[0], self.strip[0]), tokens(point[2], settings.width)
        part = lax.rem(point[2], jnp.int32(len(settings.lengths)))
        self.length = sum(jnp.where(part == i, length or 0.0, 0.0) for i, length in enumerate(settings.lengths))

    def at(self, ref: Ref, t: Array | int) -> Ref:
        """Beyond the ends of the sequence, this gives its nearest token."""
        return ref.at[(self.rows, jnp.clip(self.first + t, 0, self.count - 1), self.channels)[: len(ref.shape)]]

    def weight(self, i: int) -> Array:
        """Loads a tap from the cache at each use, since holding them all would take a quarter of the registers."""
        return strips.load_per_column(self.weights.at[i, self.channels], self.strip)

    def load(self, t: Array | int) -> tuple[Array, Array]:
        """Returns a token's input and its position."""
        return strips.load(self.at(self.x, t)), strips.load_row_values(self.at(self.positions, t), self.strip)

    def earlier(self) -> list[Array]:
        """Returns the inputs before the run, the latest first."""
        return [strips.load(self.at(self.x, -lag)) for lag in range(1, self.settings.taps)]

    def add(self, total: Array, term: Array, position: Array, lag: int) -> Array:
        """Adds `term` in the sequences whose document reaches `lag` tokens back."""
        return jnp.where(strips.per_row(position, self.strip) >= lag, total + term, total) if lag else total + term

    def activate(self, window: Sequence[Array], position: Array) -> tuple[Array, Array]:
        """Returns SiLU's output and its sigmoid."""
        has_bias = self.weights.shape[0] > len(window)
        total = self.weight(len(window)) if has_bias else strips.zeros(self.strip)
        for lag, x in enumerate(window):
            total = self.add(total, self.weight(lag) * x, position, lag)
        s = sigmoid(total)
        return total * s, s

    def scaling(self, y: Array) -> tuple[Array, Array]:
        """Returns the factor that gives y its length, and 1 / |y|². Without a length they are 1 and 0."""
        r, scaled = lax.rsqrt(jnp.square(y).sum(axis=1) + EPS), jnp.where(self.length > 0, 1.0, 0.0)
        return r * self.length + (1 - scaled), r * r * scaled


@functools.partial(jax.jit, static_argnames="settings")
def forward(x: Array, weights: Array, positions: Array, settings: Settings) -> Array:
    def kernel(point: list[Array], x: Ref, weights: Ref, positions: Ref, out: Ref) -> None:
        block = Block(point, x, weights, positions, settings)

        def step(t: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            earlier, (x, position), following = carry
            upcoming, window = block.load(t + 2), [x, *earlier]
            y, _ = block.activate(window, position)
            if any(settings.lengths):
                y *= strips.per_row(block.scaling(y)[0], block.strip)
            store_directly(y, block.at(out, t))
            return window[:-1], following, upcoming

        lax.fori_loop(0, RUN, step, (block.earlier(), block.load(0), block.load(1)))

    inputs, grid = [x, weights, positions], settings.grid(x)
    return launch("short_conv_forward", kernel, inputs, outputs=[x], grid=grid, interpret=settings.interpret)[0]


@functools.partial(jax.jit, static_argnames="settings")
def backward(x: Array, weights: Array, positions: Array, dy: Array, settings: Settings) -> Sequence[Array | None]:
    settings = settings._replace(window_size=16)  # There are two gradients for each value of the window.
    delay, grid = settings.taps - 1, settings.grid(x)

    def kernel(point: list[Array], *refs: Ref) -> None:
        x, weights, positions, dy, dx, d_weights, buffer = refs
        block = Block(point, x, weights, positions, settings)

        def load(t: Array | int) -> tuple[Array, ...]:
            return *block.load(t), strips.load(block.at(dy, t))

        def step(t: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            """`pending` holds the unfinished gradients of the `earlier` inputs, and `sums` those of the weights."""
            earlier, pending, sums, (x, position, d_out) = carry
            upcoming, window = load(t + 1), [x, *earlier]
            y, s = block.activate(window, position)
            d = d_out.astype(jnp.float32) * (block.first + t < block.count).astype(jnp.float32)
            if any(settings.lengths):
                factor, inverse_square = block.scaling(y)
                along = strips.per_row(inverse_square * (d * y).sum(axis=1), block.strip)
                d = strips.per_row(factor, block.strip) * (d - y * along)
            d *= s + y * (1 - s)

            pending = [strips.zeros(block.strip), *pending]
            pending = [block.add(total, block.weight(lag) * d, position, lag) for lag, total in enumerate(pending)]
            pl.when(t >= delay)(lambda: store_directly(pending[-1], block.at(dx, t - delay)))
            d *= (t < RUN).astype(jnp.float32)  # The next run counts its own tokens.
            d_taps = [block.add(sums[lag], d * seen, position, lag) for lag, seen in enumerate(window)]
            return window[:-1], pending[:-1], [*d_taps, *(d_bias + d for d_bias in sums[len(window) :])], upcoming

        zeros = strips.zeros(block.strip)
        start = block.earlier(), [zeros] * delay, [zeros] * weights.shape[0], load(0)
        sums = lax.fori_loop(0, RUN + delay, step, start)[2]
        strips.store_column_sums(sums, buffer, d_weights.at[point[0], point[1], :, block.channels])

    by_block = jax.ShapeDtypeStruct((grid["rows"], grid["run"], *weights.shape), jnp.float32)
    inputs, scratch = [x, weights, positions, dy], [plgpu.SMEM((len(weights), *settings.strip(x)), jnp.float32)]
    dx, d_weights = launch(
        "short_conv_backward",
        kernel,
        inputs,
        outputs=[x, by_block],
        scratch=scratch,
        grid=grid,
        interpret=settings.interpret,
    )
    return dx, d_weights.sum((0, 1)), None


_convolve = jax.custom_vjp(forward, nondiff_argnums=(3,))
_convolve.defvjp(lambda *args: (forward(*args), args[:3]), lambda settings, saved, dy: backward(*saved, dy, settings))
