"""The language model: an embedding, pre-normed blocks on a residual stream, a final norm and a head."""

import functools
from collections.abc import Callable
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
from kernels_pallas.residual_norm import Mixture, Sources
from oxjax.config.model import ModelConfig
from oxjax.model.cache import Context, Cursor
from oxjax.model.layers import MLP
from oxjax.model.mixers import MIXERS, Mixer
from oxjax.model.moe import MoE, Routing
from oxjax.model.params import Params, Role, Weight, normal, param
from oxjax.model.residual import Stream, mix, read, write
from oxjax.model.sharding import constrain, gather_tokens, on_each_device, spread_tokens


class Cache(NamedTuple):
    cursor: Cursor
    layers: tuple[Any, ...]


class Output(NamedTuple):
    hidden: Float[Array, "B T D"]  # After the final norm. The loss forms logits from it piece by piece.
    routing: dict[int, Routing]  # By layer, for those with experts.
    cache: Cache | None


class Layer(NamedTuple):
    mixer: str
    feed_forward: str | None
    sublayer: int  # Of its mixer, within a block of attention residuals.

    @property
    def reads(self) -> tuple[str, ...]:
        """The prefixes of the weights with which its sublayers read the residual stream."""
        return ("mixer_", "mlp_") if self.feed_forward else ("mixer_",)


class Block(nn.Module):
    model: "Model"
    layer: Layer

    @nn.compact
    def __call__(self, stream: Stream, ctx: Context, cache: Any) -> tuple[Stream, Context, Any, Routing | None]:
        model, cfg, (mixer, feed_forward, sublayer) = self.model, self.model.cfg, self.layer
        routing = None

        x, stream = model.read(stream, "mixer_")
        y, ctx, cache = MIXERS[mixer](cfg, name="mixer")(x, ctx.replace(kernels=model.implementation(mixer)), cache)
        stream = write(stream, y, sublayer, cfg.attn_res_block, model.residual_dtype)
        if feed_forward:
            x, stream = model.read(stream, "mlp_")
            if feed_forward == "moe":
                y, routing = MoE(cfg.moe, normal(cfg.init_std), model.implementation("moe"), name="mlp")(x, ctx.real)
            else:
                y = MLP(cfg.mlp.width, normal(cfg.init_std), name="mlp")(x)
            stream = write(stream, y, sublayer + 1, cfg.attn_res_block, model.residual_dtype)
        return stream, ctx.replace(kernels="chunked"), cache, routing

    def probes(self) -> list[Float[Array, " D"]]:
        """Returns the vectors with which its sublayers score the sources of attention residuals."""
        weights: list[Any] = [self.get_variable("params", f"{prefix}read") for prefix in self.layer.reads]
        return [read["query"] * read["norm"] for read in weights]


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


def embed(table: Float[Array, "*devices V D"], tokens: Int[Array, "B T G"]) -> Float[Array, "B T D"]:
    """Looks up the mean embedding of each bag, in one table or in each device's own copy of it."""
    if table.ndim == 2:
        return table[tokens].mean(2)
    vectors = on_each_device(lambda table, bags: table[bags].mean(1), table, spread_tokens(tokens))
    return gather_tokens(vectors, *tokens.shape[:2])


class Decoder(nn.Module):
    model: "Model"

    @nn.compact
    def __call__(self, tokens: Int[Array, "B T G"], segment_ids: Int[Array, "B T"], cache: Cache | None) -> Output:
        model, cfg = self.model, self.model.cfg
        ctx = Context.of(segment_ids, cache.cursor if cache else None, "chunked").replace(
            conv_kernels=model.implementation("conv"), gated_norm_kernels=model.implementation("gated_norm")
        )
        embedded = embed(Table(cfg, name="embed_tokens")(), tokens)
        sources: Sources = (constrain(embedded.astype(model.residual_dtype), "batch", None, None),)
        states: list[Any] = list(cache.layers) if cache else [None] * cfg.num_layers
        routing: dict[int, Routing] = {}
        run = _block_runner(model.remat)

        for stage in _stages(cfg):
            blocks = {i: Block(model, layer, name=f"layers_{i}") for i, layer in stage.items()}
            finished: Sources = ()
            mixtures: tuple[Mixture, ...] = ()
            if _reads_in_two_phases(stage, len(sources)) and not self.is_initializing():
                probes = [probe for block in blocks.values() for probe in block.probes()]
                mixtures, finished = mix(sources, probes, cfg.norm_eps, model.dtype, model.implementation("mix"))
                sources = ()
            for i, block in blocks.items():
                own, mixtures = mixtures[: len(block.layer.reads)], mixtures[len(block.layer.reads) :]
                (sources, _), ctx, states[i], routed = run(block, Stream(sources, own), ctx, states[i])
                if routed:
                    routing[i] = routed
            sources = (*finished, *sources)

        if not cfg.tie_embeddings:
            Table(cfg, name="lm_head")()
        hidden, _ = model.read(Stream(sources), "")
        return Output(hidden, routing, Cache(ctx.after, tuple(states)) if cache else None)


def _block_runner(remat: bool) -> Callable[..., Any]:
    """Returns a function that calls a block, and traces equal blocks only once. The program is still unrolled.

    `nn.jit` would trace each block anew, since their names differ, and that makes a deep model slow to start.
    """

    def apply(block: Block, variables: Any, *inputs: Any) -> Any:
        return block.apply(variables, *inputs)

    shared = jax.jit(jax.checkpoint(apply, static_argnums=0) if remat else apply, static_argnums=0, inline=True)

    def run(block: Block, *inputs: Any) -> Any:
        if block.is_initializing():
            return block(*inputs)
        return shared(Block(block.model, block.layer, parent=None), block.variables, *inputs)

    return run


def _stages(cfg: ModelConfig) -> list[dict[int, Layer]]:
    """Splits the layers wherever one begins a block of attention residuals, since all sources are finished there."""
    stages: list[dict[int, Layer]] = []
    sublayer = 0
    for i, (mixer, feed_forward) in enumerate(cfg.blocks):
        if sublayer == 0:
            stages.append({})
        stages[-1][i] = layer = Layer(mixer, feed_forward, sublayer)
        sublayer = (sublayer + len(layer.reads)) % (cfg.attn_res_block or 1)
    return stages


def _reads_in_two_phases(stage: dict[int, Layer], sources: int) -> bool:
    """Whether that moves fewer bytes. A mixture costs about as much as reading one and a half sources."""
    reads = sum(len(layer.reads) for layer in stage.values())
    return 2 * sources * (reads - 1) > 3 * reads


@dataclass(frozen=True)
class Model:
    """The decoder as pure functions of a flat dictionary of weights. Hashable, so `jax.jit` takes it as static."""

    cfg: ModelConfig
    dtype: DTypeLike = "float32"
    kernels: tuple[tuple[str, Implementation], ...] = ()  # By the keys of `operations`. The rest are chunked.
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

    @property
    def residual_dtype(self) -> DTypeLike:
        if self.cfg.residual_dtype == "auto":
            return "bfloat16" if jnp.dtype(self.dtype) == jnp.bfloat16 else "float32"
        return self.cfg.residual_dtype

    def read(self, stream: Stream, prefix: str) -> tuple[Float[Array, "B T D"], Stream]:
        return read(stream, prefix, self.cfg.hidden_size, self.cfg.norm_eps, self.dtype, self.implementation("norm"))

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
        """The kinds that `kernels` can name in this model, and the operation that each calls."""
        found = {kind: MIXERS[kind].operation for kind, _ in self.cfg.blocks}
        found |= {"moe": "grouped_matmul"} if "moe" in self.cfg.kinds else {}
        found |= {"conv": "short_conv"} if any(name.endswith("conv1d.weight") for name in self.weights) else {}
        found |= {"gated_norm": "gated_norm"} if "gdn2" in self.cfg.kinds else {}
        sources = 1
        for stage in _stages(self.cfg) if self.cfg.attn_res_block else ():
            found |= {"mix": "residual_mix"} if _reads_in_two_phases(stage, sources) else {}
            sources += sum(len(layer.reads) for layer in stage.values()) // (self.cfg.attn_res_block or 1)
        return found | {"norm": "residual_norm", "loss": "cross_entropy"}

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
