"""The peer of `gpu.py`: a kernel, or whole steps of the same model, from the fastest parts that PyTorch users have.

Those are `torch.compile`, bfloat16 autocast, fused attention, fused AdamW (cheaper than Muon) and
flash-linear-attention. A row is one document. It imports nothing of oxjax, so it runs in any environment.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace as Settings

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
compiled = torch.compile(dynamic=False, disable=DEVICE == "cpu")


def linear(fan_in: int, fan_out: int) -> nn.Linear:
    return nn.Linear(fan_in, fan_out, bias=False)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    size = v.shape[-1]
    q, k, v = (x.transpose(1, 2) for x in (q, k, F.pad(v, (0, k.shape[-1] - size))))  # The fused kernels want one size.
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)[..., :size]


def rotate(x: Tensor, channels: int) -> Tensor:
    rates = 1e4 ** -torch.linspace(0, 1, channels // 2, device=x.device)
    angle = torch.arange(x.shape[1], device=x.device)[:, None, None] * rates
    a, b, rest = x.split([channels // 2, channels // 2, x.shape[-1] - channels], -1)
    return torch.cat([a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos(), rest], -1).bfloat16()


@torch.compiler.disable
def ssd(x: Tensor, log_decay: Tensor, b: Tensor, c: Tensor) -> Tensor:
    from fla.ops.simple_gla import chunk_simple_gla

    b, c = (v.repeat_interleave(x.shape[2] // v.shape[2], 2) for v in (b, c))
    return chunk_simple_gla(c, b, x, log_decay, scale=1)[0]


class GQA(nn.Module):
    def __init__(self, width: int, cfg: Settings) -> None:
        super().__init__()
        self.cfg, self.qkv = cfg, linear(width, (cfg.heads + 2 * cfg.kv_heads) * cfg.head_dim)
        self.norms = nn.ModuleList(nn.RMSNorm(cfg.head_dim) if cfg.qk_norm else nn.Identity() for _ in "qk")
        self.out = linear(cfg.heads * cfg.head_dim, width)

    def forward(self, x: Tensor) -> Tensor:
        cfg = self.cfg
        *qk, v = self.qkv(x).unflatten(-1, (-1, cfg.head_dim)).split([cfg.heads, cfg.kv_heads, cfg.kv_heads], 2)
        q, k = (rotate(norm(y.float()), cfg.rotary_dim or cfg.head_dim) for norm, y in zip(self.norms, qk, strict=True))
        return self.out(attend(q, k, v).flatten(2))


class MLA(nn.Module):
    def __init__(self, width: int, cfg: Settings) -> None:
        super().__init__()
        self.cfg, self.sizes = cfg, [cfg.q_latent_dim, cfg.kv_latent_dim, cfg.rotary_dim]
        self.down, self.out = linear(width, sum(self.sizes)), linear(cfg.heads * cfg.value_dim, width)
        self.q, self.kv = (
            nn.Sequential(nn.RMSNorm(latent), linear(latent, cfg.heads * size), nn.Unflatten(-1, (cfg.heads, size)))
            for latent, size in zip(
                self.sizes, (cfg.head_dim + cfg.rotary_dim, cfg.head_dim + cfg.value_dim), strict=False
            )
        )

    def forward(self, x: Tensor) -> Tensor:
        cfg, (q, kv, shared) = self.cfg, self.down(x).float().split(self.sizes, -1)
        k, v = self.kv(kv).split([cfg.head_dim, cfg.value_dim], -1)
        k = torch.cat([shared[:, :, None].expand(-1, -1, cfg.heads, -1), k], -1)
        return self.out(attend(rotate(self.q(q), cfg.rotary_dim), rotate(k, cfg.rotary_dim), v).flatten(2))


class Mamba2(nn.Module):
    def __init__(self, width: int, cfg: Settings) -> None:
        super().__init__()
        inner, state = cfg.heads * cfg.head_dim, cfg.groups * cfg.state_size
        self.cfg, self.sizes, channels = cfg, [inner, state, state], inner + 2 * state
        self.into, self.out = linear(width, inner + channels + cfg.heads), linear(inner, width)
        self.taps, self.norm = nn.Parameter(torch.randn(cfg.conv_size + 1, channels) / 4), nn.RMSNorm(inner)
        self.a_log, self.dt_bias, self.skip = (nn.Parameter(torch.zeros(cfg.heads)) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        cfg, length = self.cfg, x.shape[1]
        gate, xbc, dt = self.into(x).split([self.sizes[0], sum(self.sizes), cfg.heads], -1)
        history, dt = F.pad(xbc, (0, 0, cfg.conv_size - 1, 0)), F.softplus(dt + self.dt_bias)
        xbc = F.silu(self.taps[-1] + sum(self.taps[i] * history[:, i : i + length] for i in range(cfg.conv_size)))
        x, b, c = xbc.bfloat16().split(self.sizes, -1)
        x, b, c = x.unflatten(-1, (cfg.heads, -1)), b.unflatten(-1, (cfg.groups, -1)), c.unflatten(-1, (cfg.groups, -1))
        y = ssd((x * dt[..., None]).bfloat16(), -self.a_log.exp() * dt, b, c) + self.skip[:, None] * x
        return self.out(self.norm(y.flatten(2) * F.silu(gate)))


class GDN2(nn.Module):
    def __init__(self, width: int, cfg: Settings) -> None:
        from fla.layers import GatedDeltaNet2

        super().__init__()
        self.layer = GatedDeltaNet2(width, head_dim=cfg.head_dim, num_heads=cfg.heads, conv_size=cfg.conv_size)

    @torch.compiler.disable  # It is made of fused kernels already.
    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)[0]


class MLP(nn.Module):
    def __init__(self, width: int, cfg: Settings) -> None:
        super().__init__()
        self.up, self.down = linear(width, 2 * cfg.width), linear(cfg.width, width)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


class MoE(nn.Module):
    def __init__(self, width: int, cfg: Settings) -> None:
        super().__init__()
        self.cfg, self.router = cfg, linear(width, cfg.experts)
        self.shared = MLP(width, Settings(width=cfg.shared_experts * cfg.width))
        shapes = (width, 2 * cfg.width), (cfg.width, width)
        self.up, self.down = (nn.Parameter(torch.randn(cfg.experts, *shape) / 50) for shape in shapes)

    def forward(self, x: Tensor) -> Tensor:
        scores, chosen = self.router(x).topk(self.cfg.top_k)
        experts, order = chosen.flatten().sort()
        ends = (experts <= torch.arange(self.cfg.experts, device=x.device)[:, None]).sum(1, dtype=torch.int32)
        rows = x.flatten(0, 1)[order // self.cfg.top_k].bfloat16()
        gate, up = F.grouped_mm(rows, self.up.bfloat16(), offs=ends).chunk(2, -1)
        y = F.grouped_mm(F.silu(gate) * up, self.down.bfloat16(), offs=ends)[order.argsort()]
        return self.shared(x) + (scores.softmax(-1)[..., None] * y.view(*chosen.shape, -1)).sum(2)


class Sublayer(nn.Module):
    """A read of the residual stream, and what takes its result."""

    def __init__(self, width: int, inner: nn.Module, attends: bool) -> None:
        super().__init__()
        self.inner, self.weight = inner, nn.Parameter(torch.ones(width))
        self.probe = nn.Parameter(torch.ones(2, width) / width) if attends else None

    def forward(self, sources: list[Tensor], starts_block: bool) -> list[Tensor]:
        if self.probe is None:
            return [*sources[: int(starts_block)], _plain(self.inner, sources[0], self.weight, not starts_block)]
        from fla.ops.attnres import fused_attnres

        y = _apply(self.inner, fused_attnres(self.probe[0], sources, self.probe[1], self.weight))
        return [*sources, y] if starts_block else [*sources[:-1], sources[-1] + y]


@compiled
def _plain(inner: nn.Module, x: Tensor, weight: Tensor, adds: bool) -> Tensor:
    y = inner(F.rms_norm(x.float(), weight.shape, weight))
    return x + y if adds else y.to(x.dtype)


@compiled
def _apply(inner: nn.Module, x: Tensor) -> Tensor:
    return inner(x).to(x.dtype)


@compiled
def _loss(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    logits = F.linear(hidden, F.pad(head, (0, 0, 0, -len(head) % 128)))
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


class Model(nn.Module):
    def __init__(self, cfg: Settings, layers: int) -> None:
        super().__init__()
        classes = {cls.__name__.lower(): cls for cls in (GQA, MLA, Mamba2, GDN2, MLP, MoE)}
        kinds = [kind for i in range(layers) for kind in cfg.pattern[i % len(cfg.pattern)].split("+")]
        inner = [*(classes[kind](cfg.hidden_size, getattr(cfg, kind)) for kind in kinds), nn.Identity()]
        self.cfg, self.table = cfg, nn.Parameter(torch.randn(cfg.vocab_size, cfg.hidden_size) / 50)
        self.parts = nn.ModuleList(Sublayer(cfg.hidden_size, x, i and cfg.attn_res_block) for i, x in enumerate(inner))

    def forward(self, tokens: Tensor) -> Tensor:
        block, sources = self.cfg.attn_res_block, [F.embedding(tokens[:, :-1], self.table)]
        stream = "bfloat16" if self.cfg.residual_dtype == "auto" else self.cfg.residual_dtype
        sources[0] = sources[0].to(getattr(torch, stream))
        for i, part in enumerate(self.parts):
            sources = part(sources, i == len(self.parts) - 1 or bool(block and i % block == 0))
        return _loss(sources[-1], self.table, tokens[:, 1:])


def seconds(call: Callable[[], object], count: int, rounds: int) -> float:
    times = []
    for _ in range(rounds + 1):
        started = time.perf_counter()
        for _ in range(count):
            call()
        getattr(torch, DEVICE).synchronize()
        times.append((time.perf_counter() - started) / count)
    return statistics.median(times[1:])


def step_job(config: Settings, parameters: int) -> dict:
    train = config.train

    def micro_step(model: Model) -> None:
        tokens = torch.randint(config.model.vocab_size, (train.batch_size, train.seq_len + 1), device=DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(tokens)
        (loss / train.grad_accum).backward()

    model = Model(config.model, config.model.num_layers).to(DEVICE)
    found = sum(p.numel() for p in model.parameters())
    if not 0 <= parameters - found <= 2 * config.model.num_layers:  # It has no value residual.
        raise ValueError(f"The models differ: {parameters:,} and {found:,} parameters")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step() -> None:
        for _ in range(train.grad_accum):
            micro_step(model)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return {"tokens_per_second": train.grad_accum * train.batch_size * train.seq_len / seconds(step, 1, 3)}


def kernel_job(operation: str, sizes: dict[str, int]) -> dict:
    def draw(axes: str) -> Tensor:
        return torch.randn([sizes[axis] for axis in axes], device=DEVICE, dtype=torch.bfloat16)

    if operation == "attention":
        function, inputs = attend, [draw("BTHK"), draw("BTGK"), draw("BTGV")]
    elif operation == "ssd":
        function, inputs = ssd, [draw("BTHP"), -draw("BTH").float().abs() / 20, draw("BTGN"), draw("BTGN")]
    else:
        from fla.ops.gdn2 import chunk_gdn2

        def function(*inputs: Tensor) -> Tensor:
            return chunk_gdn2(*inputs, disable_recompute=True)[0]

        inputs = [*(F.normalize(draw("BTHK"), dim=-1) for _ in "qk"), draw("BTHV"), -draw("BTHK").float().abs() / 20]
        inputs += [draw("BTHK").sigmoid(), draw("BTHV").sigmoid()]
    cotangent = torch.randn_like(function(*(x.requires_grad_() for x in inputs)))

    def both_passes() -> object:
        return torch.autograd.grad(function(*inputs), inputs, cotangent)

    return {"ms": 1e3 * seconds(both_passes, 20, 5)}


if __name__ == "__main__":
    torch._dynamo.config.recompile_limit = 64  # One program for each kind of sublayer.
    task = json.loads(sys.argv[1])
    if "config" in task:
        figures = step_job(json.loads(sys.argv[1], object_hook=lambda x: Settings(**x)).config, task["parameters"])
    else:
        figures = kernel_job(**task)
    print(json.dumps(figures | {"torch": torch.__version__, "device": DEVICE}))
