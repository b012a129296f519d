"""A dropless mixture of experts (arXiv 2401.04088) with shared experts (arXiv 2401.06066).

p = softmax(gate x)        y = shared(x) + Σ_{e in the top k} p_e / Σ_{top k} p · expert_e(x)
balance = n Σ_e f_e p̄_e    f_e: the share of tokens that chose e;  p̄_e: the mean of p_e  (arXiv 2101.03961)
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas.grouped_matmul import grouped_matmul
from oxjax.config.model import MoEConfig
from oxjax.layers.basic import MLP
from oxjax.params import Initialiser, Role, param
from oxjax.sharding import partition


class MoE(nn.Module):
    cfg: MoEConfig
    initialiser: Initialiser

    @nn.compact
    def __call__(
        self, x: Float[Array, "B T D"], real: Bool[Array, "B T"]
    ) -> tuple[Float[Array, "B T D"], Float[Array, " B"]]:
        """Also gives each row's balance loss. Taken per row, it is the same however rows are split into batches."""
        cfg = self.cfg
        p = jax.nn.softmax(Router(cfg.experts, self.initialiser, name="gate")(x))
        top, chosen = jax.lax.top_k(p, cfg.top_k)
        y = Experts(cfg, self.initialiser, name="experts")(x, chosen, top / top.sum(-1, keepdims=True))
        if cfg.shared_experts:
            y += MLP(cfg.shared_experts * cfg.width, self.initialiser, name="shared_experts")(x)

        share = (real / jnp.maximum(real.sum(1, keepdims=True), 1))[..., None]
        load = (share * jax.nn.one_hot(chosen, cfg.experts).sum(2)).sum(1)
        return y, cfg.experts * (load * (share * p).sum(1)).sum(-1)


class Router(nn.Module):
    experts: int
    initialiser: Initialiser

    @nn.compact
    def __call__(self, x: Float[Array, "B T D"]) -> Float[Array, "B T E"]:
        shape = (self.experts, x.shape[-1])
        w = param(self, "weight", shape, axes=(None, None), role=Role.ROUTER, init=self.initialiser)
        return jnp.einsum("BTD,ED->BTE", x.astype(jnp.float32), w, precision="highest")


class Experts(nn.Module):
    cfg: MoEConfig
    initialiser: Initialiser

    @nn.compact
    def __call__(
        self, x: Float[Array, "B T D"], chosen: Int[Array, "B T K"], gates: Float[Array, "B T K"]
    ) -> Float[Array, "B T D"]:
        cfg, sizes = self.cfg, {"mlp": self.cfg.width, "embed": x.shape[-1]}

        def matrices(name: str, fan_out: str, fan_in: str) -> Array:
            shape, use = (cfg.experts, sizes[fan_out], sizes[fan_in]), cfg.top_k / cfg.experts
            return param(
                self, name, shape, axes=(None, fan_out, fan_in), role=Role.MATRIX, init=self.initialiser, use=use
            )

        gate, up = matrices("gate_proj", "mlp", "embed"), matrices("up_proj", "mlp", "embed")
        down = matrices("down_proj", "embed", "mlp")
        if jax.sharding.get_abstract_mesh().size <= 1:
            return _run_experts(x, chosen, gates, gate, up, down)

        # Each device sorts only its own rows, and runs its own channels of every expert.
        rows = partition(x.shape, ("batch", None, None))
        inward, outward = partition(up.shape, (None, "mlp", None)), partition(down.shape, (None, None, "mlp"))
        return jax.shard_map(
            lambda *args: jax.lax.psum(_run_experts(*args), outward[2] or ()),
            in_specs=(rows, rows, rows, inward, inward, outward),
            out_specs=rows,
            check_vma=False,
        )(x, chosen, gates, gate, up, down)


def _run_experts(x: Array, chosen: Array, gates: Array, gate: Array, up: Array, down: Array) -> Array:
    """Sorts the B·T·K choices by expert, so that each expert meets one run of rows."""
    order = jnp.argsort(chosen.ravel(), stable=True)
    sizes = jnp.bincount(chosen.ravel(), length=len(gate))
    rows = x.reshape(-1, x.shape[-1])[order // chosen.shape[-1]]
    hidden = jax.nn.silu(grouped_matmul(rows, gate, sizes)) * grouped_matmul(rows, up, sizes)
    y = grouped_matmul(hidden, down, sizes)[jnp.argsort(order)].reshape(*chosen.shape, -1)
    return (gates[..., None] * y).sum(2).astype(x.dtype)
