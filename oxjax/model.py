"""The language model: an embedding, pre-normed blocks on a float32 residual stream, a final norm and a head."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from kernels_pallas.dispatch import Implementation
from kernels_pallas.precision import matmul
from oxjax.config.model import ModelConfig
from oxjax.layers.basic import MLP, RMSNorm
from oxjax.layers.context import Context, Cursor
from oxjax.layers.mixers import MIXERS, Mixer
from oxjax.layers.moe import MoE
from oxjax.params import Params, Role, Weight, normal, param
from oxjax.sharding import constrain


class Cache(NamedTuple):
    cursor: Cursor
    layers: tuple[Any, ...]


class Output(NamedTuple):
    hidden: Float[Array, "B T D"]  # After the final norm. The loss forms logits from it piece by piece.
    balance: Float[Array, " B"]  # The mean over the MoE layers; 0 without any.
    cache: Cache | None


class Block(nn.Module):
    cfg: ModelConfig
    kinds: tuple[str, str | None]
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Float[Array, "B T D"], ctx: Context, cache: Any) -> tuple[Array, Context, Any, Array]:
        cfg, (mixer, feed_forward), balance = self.cfg, self.kinds, jnp.zeros(len(x))
        h = RMSNorm(cfg.norm_eps, name="mixer_norm")(x).astype(self.dtype)
        y, ctx, cache = MIXERS[mixer](cfg, name="mixer")(h, ctx, cache)
        x = constrain(x + y, "batch", None, None)
        if feed_forward:
            h = RMSNorm(cfg.norm_eps, name="mlp_norm")(x).astype(self.dtype)
            if feed_forward == "moe":
                y, balance = MoE(cfg.moe, normal(cfg.init_std), name="mlp")(h, ctx.real)
            else:
                y = MLP(cfg.mlp.width, normal(cfg.init_std), name="mlp")(h)
            x = constrain(x + y, "batch", None, None)
        return x, ctx, cache, balance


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
    cfg: ModelConfig
    dtype: DTypeLike
    remat: bool

    @nn.compact
    def __call__(self, tokens: Int[Array, "B T G"], ctx: Context, cache: Cache | None) -> Output:
        cfg, states, balance = self.cfg, [], jnp.zeros(len(tokens))
        x = constrain(Table(cfg, name="embed_tokens")()[tokens].mean(2), "batch", None, None)
        block = nn.remat(Block) if self.remat else Block
        for i, kinds in enumerate(cfg.blocks):
            x, ctx, state, term = block(cfg, kinds, self.dtype, name=f"layers_{i}")(x, ctx, cache and cache.layers[i])
            states.append(state)
            balance += term
        if not cfg.tie_embeddings:
            Table(cfg, name="lm_head")()
        hidden = RMSNorm(cfg.norm_eps, name="norm")(x).astype(self.dtype)
        moe_layers = sum(feed_forward == "moe" for _, feed_forward in cfg.blocks)
        return Output(hidden, balance / max(moe_layers, 1), cache and Cache(ctx.after, tuple(states)))


@dataclass(frozen=True)
class Model:
    """The decoder as pure functions of a flat dictionary of weights. Hashable, so `jax.jit` takes it as static."""

    cfg: ModelConfig
    dtype: DTypeLike = "float32"
    kernels: Implementation = "chunked"
    remat: bool = False

    def __call__(
        self, params: Params, tokens: Int[Array, "B T G"], segment_ids: Int[Array, "B T"], cache: Cache | None = None
    ) -> Output:
        """A position reads the mean embedding of a bag of G tokens. An ordinary token is a bag of one."""
        ctx = Context.of(segment_ids, cache.cursor if cache else None, self.kernels)
        nested = unflatten_dict({name.replace("layers.", "layers_"): w for name, w in params.items()}, sep=".")
        output: Any = Decoder(self.cfg, self.dtype, self.remat).apply({"params": nested}, tokens, ctx, cache)
        return output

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
    def weights(self) -> dict[str, Weight]:
        """Every weight's declaration, by name. Nothing is allocated."""
        return _declarations(self.cfg)


@functools.cache
def _declarations(cfg: ModelConfig) -> dict[str, Weight]:
    def trace() -> Any:
        ids = jnp.ones((1, 1), jnp.int32)
        return Decoder(cfg, "float32", False).init({}, ids[..., None], Context.of(ids, None, "reference"), None)

    nested = jax.eval_shape(trace)["weights"]
    return {name.replace("layers_", "layers."): w for name, w in flatten_dict(nested, sep=".").items()}
