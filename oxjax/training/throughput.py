"""A roofline estimate of a train step's time on a GPU, from the launches of its compiled program.

A launch takes the longer of its arithmetic and its memory traffic, and nothing overlaps. The rates are an H100's, those
of the kernels from docs/performance.md. Other GPUs get the same shares of their data sheets' figures.
"""

import collections
from collections.abc import Sequence

from kernels_pallas.gpus import GPU, GPUS
from kernels_pallas.hlo import Launch
from oxjax.params import Role
from oxjax.sharding import ways
from oxjax.training.plan import Plan

H100 = GPUS["h100"]
PRODUCT_FLOPS = 640e12  # This and the next two are assumptions.
PASS_BYTES = 2.7e12
LAUNCH_SECONDS = 2e-6
# Bytes per second through an operation's kernels, forward and backward: what they move, over their measured time. The
# convolution and the delta rule have changed since, and keep these rates until they are measured again.
SCAN_BYTES = {"delta_rule": 1.37e12, "ssd": 1.33e12, "selective_scan": 0.52e12, "short_conv": 0.8e12}
KERNEL_BYTES = 2.1e12  # The norm's rate, which every other kernel gets too.
# These are bound by arithmetic. The FLOPs are the model's, without those that the kernels repeat or spend on padding.
KERNEL_FLOPS = {"attention": 253e12, "grouped_matmul": 263e12}
LINK_SHARE, COLLECTIVE_SECONDS = 0.7, 20e-6  # These two are assumptions.


def step_seconds(plan: Plan, launches: Sequence[Launch], gpu: GPU) -> float:
    arithmetic, bandwidth = gpu.flops / H100.flops, gpu.bytes_per_second / H100.bytes_per_second
    seconds: dict[str, float] = collections.defaultdict(float)  # By operation.
    for launch in launches:
        operation = ""
        if launch.kind == "collective":
            once = _collective_seconds(launch, plan.mesh.size, gpu)
        elif launch.kind == "kernel":
            operation = next((name for name in (*SCAN_BYTES, *KERNEL_FLOPS) if launch.name.startswith(name)), "")
            scan = SCAN_BYTES.get(operation)  # A scan needs both units, so it gains only what the slower one does.
            once = launch.moved_bytes / (scan * min(arithmetic, bandwidth) if scan else KERNEL_BYTES * bandwidth)
        else:
            once = max(launch.flops / (PRODUCT_FLOPS * arithmetic), launch.moved_bytes / (PASS_BYTES * bandwidth))
            once += LAUNCH_SECONDS
        seconds[operation] += launch.trips * once
    for operation, flops in _kernel_flops(plan).items():
        if operation in seconds:  # Otherwise it is chunked, and its products have been counted.
            seconds[operation] = max(seconds[operation], flops / (KERNEL_FLOPS[operation] * arithmetic))
    return sum(seconds.values())


def _collective_seconds(launch: Launch, devices: int, gpu: GPU) -> float:
    """On a ring, an all-reduce sends its array twice, and the other collectives once."""
    sent = launch.moved_bytes * (devices - 1) / devices * (2 if launch.name == "all-reduce" else 1)
    return COLLECTIVE_SECONDS + sent / (LINK_SHARE * gpu.link_bytes_per_second)


def _kernel_flops(plan: Plan) -> dict[str, float]:
    """Returns one device's FLOPs in a step for each operation of KERNEL_FLOPS."""
    model = plan.model
    attention = sum(mixer.mixing_flops(plan.shape[2]) for mixer in model.mixers if mixer.operation == "attention")
    experts = sum(2 * w.size * w.use for w in model.weights.values() if w.role is Role.MATRIX and len(w.shape) > 2)
    passes = 4 if model.remat else 3  # The backward pass counts for two.
    tokens = plan.tokens_per_step / (ways("batch", plan.mesh) * ways("heads", plan.mesh))
    return {"attention": passes * tokens * attention, "grouped_matmul": passes * tokens * experts}
