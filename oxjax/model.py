"""The language model: an embedding, pre-normed blocks on a residual stream, a final norm and a head."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from kernels_pallas.dispatch import Implementation
from kernels_pallas.precision import matmul
from oxjax.config.model import ModelConfig
from oxjax.layers.basic import MLP
from oxjax.layers.context import Context, Cursor
from oxjax.layers.mixers import MIXERS, Mixer
from oxjax.layers.moe import MoE, Routing
from oxjax.layers.residual import Sources, read, write
from oxjax.params import Params, Role, Weight, normal, param
from oxjax.sharding import constrain


class Cache(NamedTuple):
    cursor: Cursor
    layers: tuple[Any, ...]


class Output(NamedTuple):
    hidden: Float[Array, "B T D"]  # After the final norm. The loss forms logits from it piece by piece.
    routing: dict[int, Routing]  # By layer, for those with experts.
    cache: Cache | None


class Block(nn.Module):
    model: "Model"
    mixer: str
    feed_forward: str | None
    sublayer: int  # Of its mixer, within a block of attention residuals.

    @nn.compact
    def __call__(self, sources: Sources, ctx: Context, cache: Any) -> tuple[Sources, Context, Any, Routing | None]:
        cfg, mixer, feed_forward, sublayer = self.model.cfg, self.mixer, self.feed_forward, self.sublayer
        routing = None

        x, sources = self.model.read(sources, "mixer_")
        ctx = ctx.replace(kernels=self.model.implementation(mixer), conv_kernels=self.model.implementation("conv"))
        y, ctx, cache = MIXERS[mixer](cfg, name="mixer")(x, ctx, cache)
        sources = write(sources, y, sublayer, cfg.attn_res_block)
        if feed_forward:
            x, sources = self.model.read(sources, "mlp_")
            if feed_forward == "moe":
                moe = MoE(cfg.moe, normal(cfg.init_std), self.model.implementation("moe"), name="mlp")
                y, routing = moe(x, ctx.real)
            else:
                y = MLP(cfg.mlp.width, normal(cfg.init_std), name="mlp")(x)
            sources = write(sources, y, sublayer + 1, cfg.attn_res_block)
        return sources, ctx, cache, routing


class Table(nn.Module):
    """A vector for each token: the embedding, or an untied head."""

    cfg: ModelConfig

    @nn.compact
    def __call__(self) -> Float[Array, "V D"]:
        assert self.cfg.vocab_size, "the vocabulary is settled before a model is built"
        shape = (self.cfg.vocab_size, self.cfg.hidden_size)
        return param(
            self, "weight", shape, axes=("vocab", "embed"), role=Role.EMBEDDING, init=normal(self.cfg.init_std)
        )


class Decoder(nn.Module):
    model: "Model"

    @nn.compact
    def __call__(self, tokens: Int[Array, "B T G"], segment_ids: Int[Array, "B T"], cache: Cache | None) -> Output:
        cfg = self.model.cfg

        def run(place: tuple, params: Any, *inputs: Any) -> Any:
            block = Block(self.model, *place, parent=None)
            return (block.apply({"params": params}, *inputs), None) if params else block.init_with_output({}, *inputs)

        # Equal blocks are traced and differentiated once, which shortens the start. The program is still unrolled.
        run = jax.checkpoint(run, static_argnums=0) if self.model.remat else run
        run, sublayer = jax.jit(run, static_argnums=0, inline=True), 0
        ctx = Context.of(segment_ids, cache.cursor if cache else None, "chunked")
        embedded = Table(cfg, name="embed_tokens")()[tokens].mean(2)
        sources: Sources = (constrain(embedded.astype(cfg.residual_dtype), "batch", None, None),)
        states: list[Any] = []
        routing: dict[int, Routing] = {}
        for i, (mixer, feed_forward) in enumerate(cfg.blocks):
            params: Any = self.get_variable("params", f"layers_{i}")
            place = mixer, feed_forward, sublayer
            (sources, ctx, state, routed), declared = run(place, params, sources, ctx, cache and cache.layers[i])
            if declared:
                self.put_variable("weights", f"layers_{i}", declared["weights"])
            sublayer = (sublayer + 1 + bool(feed_forward)) % (cfg.attn_res_block or 1)
            states.append(state)
            routing |= {i: routed} if routed else {}
        if not cfg.tie_embeddings:
            Table(cfg, name="lm_head")()
        hidden, _ = self.model.read(sources, "")
        return Output(hidden, routing, cache and Cache(ctx.after, tuple(states)))


@dataclass(frozen=True)
class Model:
    """The decoder as pure functions of a flat dictionary of weights. Hashable, so `jax.jit` takes it as static."""

    cfg: ModelConfig
    dtype: DTypeLike = "float32"
    kernels: tuple[tuple[str, Implementation], ...] = ()  # By kind of mixer, "moe", "conv" or "norm". Else chunked.
    remat: bool = False

    def __call__(
        self, params: Params, tokens: Int[Array, "B T G"], segment_ids: Int[Array, "B T"], cache: Cache | None = None
    ) -> Output:
        """A position reads the mean embedding of a bag of G tokens. An ordinary token is a bag of one."""
        chex.assert_shape(tokens, (*segment_ids.shape, None))
        nested = unflatten_dict({name.replace("layers.", "layers_"): w for name, w in params.items()}, sep=".")
        output: Any = Decoder(self).apply({"params": nested}, tokens, segment_ids, cache)
        return output

    def implementation(self, kind: str) -> Implementation:
        return dict(self.kernels).get(kind, "chunked")

    def read(self, sources: Sources, prefix: str) -> tuple[Float[Array, "B T D"], Sources]:
        return read(sources, prefix, self.cfg.norm_eps, self.dtype, self.implementation("norm"))

    def head(self, params: Params) -> Float[Array, "V D"]:
        return params["embed_tokens.weight" if self.cfg.tie_embeddings else "lm_head.weight"]

    def logits(self, params: Params, hidden: Float[Array, "B T D"]) -> Float[Array, "B T V"]:
        return matmul("BTD,VD->BTV", hidden, self.head(params), self.dtype)

    def init_cache(self, batch: int, capacity: int) -> Cache:
        return Cache(Cursor.start(batch), tuple(m.init_cache(batch, capacity, self.dtype) for m in self.mixers))

    @property
    def mixers(self) -> list[Mixer]:
        return [MIXERS[mixer](self.cfg, parent=None) for mixer, _ in self.cfg.blocks]

    @property
    def operations(self) -> dict[str, str]:
        """The kinds that `kernels` can name in this model, and the folder of `kernels_pallas` that each calls."""
        found = {kind: MIXERS[kind].operation for kind, _ in self.cfg.blocks}
        found |= {"moe": "grouped_matmul"} if "moe" in self.cfg.kinds else {}
        found |= {"conv": "short_conv"} if any(name.endswith("conv1d.weight") for name in self.weights) else {}
        return found | {"norm": "residual_norm"}

    @property
    def weights(self) -> dict[str, Weight]:
        """Every weight's declaration, by name. Nothing is allocated."""
        return _declarations(self.cfg)


@functools.cache
def _declarations(cfg: ModelConfig) -> dict[str, Weight]:
    def trace() -> Any:
        ids = jnp.ones((1, 1), jnp.int32)
        return Decoder(Model(cfg)).init({}, ids[..., None], ids, None)

    nested = jax.eval_shape(trace)["weights"]
    return {name.replace("layers_", "layers."): w for name, w in flatten_dict(nested, sep=".").items()}
