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

    @property
    def shared_bytes(self) -> int:
        return shared_bytes(self.capability)


GPUS = {
    "t4": GPU("Tesla T4", (7, 5), 40, 15 << 30, 320 * 10**9),
    "a100": GPU("NVIDIA A100", (8, 0), 108, 79 << 30, 2039 * 10**9),
    "l4": GPU("NVIDIA L4", (8, 9), 58, 22 << 30, 300 * 10**9),
    "h100": GPU("NVIDIA H100", (9, 0), 132, 79 << 30, 3350 * 10**9),
    "h200": GPU("NVIDIA H200", (9, 0), 132, 139 << 30, 4800 * 10**9),
    "b200": GPU("NVIDIA B200", (10, 0), 148, 178 << 30, 8000 * 10**9),
    "rtx6000": GPU("NVIDIA RTX PRO 6000", (12, 0), 188, 95 << 30, 1792 * 10**9),
}
