"""The NVIDIA GPUs that oxjax can compile for, by their data sheets."""

from dataclasses import dataclass


def shared_bytes(capability: tuple[int, int]) -> int:
    """The most shared memory that one block can have."""
    if capability[0] in (9, 10, 11):
        return 227 << 10
    return {(7, 5): 64, (8, 0): 163, (8, 7): 163}.get(capability, 99) << 10


@dataclass(frozen=True)
class GPU:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    memory_bytes: int
    bytes_per_second: int
    flops: float  # Of dense 16-bit products that are summed in float32.
    link_bytes_per_second: float  # To another GPU, in one direction: NVLink if it has that, or else PCIe.

    @property
    def shared_bytes(self) -> int:
        return shared_bytes(self.capability)


GPUS = {
    "t4": GPU("Tesla T4", (7, 5), 40, 15 << 30, 320 * 10**9, 65e12, 16e9),
    "a100": GPU("NVIDIA A100", (8, 0), 108, 79 << 30, 2039 * 10**9, 312e12, 300e9),
    "a100-40": GPU("NVIDIA A100-SXM4-40GB", (8, 0), 108, 39 << 30, 1555 * 10**9, 312e12, 300e9),
    "l4": GPU("NVIDIA L4", (8, 9), 58, 22 << 30, 300 * 10**9, 121e12, 32e9),
    "rtx4090": GPU("NVIDIA GeForce RTX 4090", (8, 9), 128, 23 << 30, 1008 * 10**9, 165e12, 32e9),
    "h100": GPU("NVIDIA H100", (9, 0), 132, 79 << 30, 3350 * 10**9, 989e12, 450e9),
    "h200": GPU("NVIDIA H200", (9, 0), 132, 139 << 30, 4800 * 10**9, 989e12, 450e9),
    "b200": GPU("NVIDIA B200", (10, 0), 148, 178 << 30, 8000 * 10**9, 2250e12, 900e9),
    "rtx6000": GPU("NVIDIA RTX PRO 6000", (12, 0), 188, 95 << 30, 1792 * 10**9, 504e12, 64e9),
}
