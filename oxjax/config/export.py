"""The settings of an export."""

from dataclasses import dataclass
from typing import Literal

DType = Literal["float32", "bfloat16", "float16"]


@dataclass(frozen=True, kw_only=True)
class ExportConfig:
    dtype: DType = "float32"  # Of the weights in export/.
