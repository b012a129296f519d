"""Differentiable scans, attention and fused layers for JAX, with Pallas kernels for NVIDIA GPUs.

This package knows nothing of models or training. Each operation is a folder: `reference.py` is the specification,
`chunked.py` the matmul form in plain JAX, `mosaic*.py` the Pallas kernels, and `__init__.py` the function that callers
use. The kernels, and Mosaic GPU with them, are imported only when a call asks for them.
"""

from kernels_pallas.attention import attention, qkv_attention
from kernels_pallas.cross_entropy import cross_entropy
from kernels_pallas.delta_rule import delta_rule, gated_delta_rule
from kernels_pallas.dispatch import MeshAxes
from kernels_pallas.gated_norm import gated_norm
from kernels_pallas.grouped_matmul import grouped_matmul
from kernels_pallas.mamba3 import mamba3
from kernels_pallas.residual_norm import residual_mix, residual_norm
from kernels_pallas.selective_scan import selective_scan
from kernels_pallas.short_conv import short_conv
from kernels_pallas.ssd import ssd

__all__ = [
    "MeshAxes",
    "attention",
    "cross_entropy",
    "delta_rule",
    "gated_delta_rule",
    "gated_norm",
    "grouped_matmul",
    "mamba3",
    "qkv_attention",
    "residual_mix",
    "residual_norm",
    "selective_scan",
    "short_conv",
    "ssd",
]
