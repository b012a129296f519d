"""The sizes that a micro-batch may have, and the memory that it must fit in.

A config fixes the sequences in a step. Gradient accumulation is exact, so how they are split changes only the rounding.
Every size here counts the sequences on one device.
"""

import math
import os
from collections.abc import Sequence
from typing import Any

import jax

from kernels_pallas.gpus import GPU, GPUS
from oxjax import hosts
from oxjax.config.model import ModelConfig
from oxjax.config.schema import Config, TrainConfig
from oxjax.config.values import Share, convert
from oxjax.errors import UserError

ACCELERATOR_TOKENS = 32_768  # In a micro-batch. Larger ones save too few launches to be worth their memory.
CPU_TOKENS = 512  # In a pass through a model 384 or more wide. More are no faster on a CPU, and need more memory.
EXPERT_TOKENS = 128  # For each expert in a pass. With fewer, the time goes into reading its weights.
MEMORY_SHARES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


def sizes(train: TrainConfig, devices: int) -> list[int]:
    """Returns the sizes that divide a step evenly over `devices`, in rising order."""
    share, left_over = divmod(train.batch_size * train.grad_accum, devices)
    step = f"train.batch_size={train.batch_size}"
    if train.grad_accum > 1:
        step += f" × train.grad_accum={train.grad_accum}"
    if left_over:
        raise UserError(f"{step} must be a multiple of the {devices} devices that share its sequences")
    small = [n for n in range(1, math.isqrt(share) + 1) if share % n == 0]
    divisors = sorted({*small, *(share // n for n in small)})
    if train.micro_batch_size and train.micro_batch_size not in divisors:
        raise UserError(
            f"train.micro_batch_size={train.micro_batch_size} must divide the {share} sequences that {step} gives "
            f"each of {devices} devices: unset it, or choose from {', '.join(map(str, divisors))}"
        )
    return divisors


def preferred_size(config: Config, devices: int, platform: str, memory_is_known: bool) -> int:
    """Returns the size that would be best if there were enough memory."""
    train, possible = config.train, sizes(config.train, devices)
    if train.micro_batch_size:
        return train.micro_batch_size
    written = max(1, train.batch_size // devices)
    if platform == "cpu":
        if train.batch_size % devices == 0:
            possible = [n for n in possible if written % n == 0]
        return next((n for n in possible if n * train.seq_len >= _cpu_tokens(config.model)), possible[-1])
    most = max(written, ACCELERATOR_TOKENS // train.seq_len) if memory_is_known else written
    return max(n for n in possible if n <= most)


def _cpu_tokens(cfg: ModelConfig) -> int:
    """A narrow model takes more tokens in a pass, so that its operations are long enough to pay for their calls."""
    routed = EXPERT_TOKENS * cfg.moe.experts // cfg.moe.top_k if "moe" in cfg.kinds else 0
    return max(CPU_TOKENS * min(4, max(1, 384 // cfg.hidden_size)), routed)


def memory_limit(devices: Sequence[Any]) -> int | None:
    """Returns the bytes that JAX may use on the smallest device, or None if unknown. Every process must call this.

    Asking allocates nothing: JAX claims its share of a GPU with the first array, so autotuning still finds it free.
    """
    device = devices[0]
    if device.platform == "cpu":
        return None
    if _is_absent(device):
        return next((usable_bytes(gpu) for gpu in GPUS.values() if gpu.name == device.device_kind), None)

    def local_limits() -> list[int | None]:
        ours = [device for device in devices if device.process_index == jax.process_index()]
        return [(device.memory_stats() or {}).get("bytes_limit") for device in ours]

    return min((limit for limits in hosts.from_each(local_limits) for limit in limits if limit), default=None)


def _is_absent(device: Any) -> bool:
    """Whether the device only stands in for one, as with `oxjax info --gpu`."""
    if isinstance(device, jax.Device):
        return device.client.runtime_type == "compile_only_runtime"
    return not hasattr(device, "memory_stats")


def usable_bytes(gpu: GPU) -> int:
    """JAX takes three quarters of a GPU's memory, unless one of its variables says otherwise."""
    name = next((name for name in MEMORY_SHARES if os.environ.get(name)), MEMORY_SHARES[0])
    return int(gpu.memory_bytes * convert(Share, os.environ.get(name) or 0.75, name))
