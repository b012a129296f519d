"""The layers that move information between tokens, by the name of their config section."""

from oxjax.layers.mixers.base import Mixer
from oxjax.layers.mixers.gqa import GQA
from oxjax.layers.mixers.mamba2 import Mamba2
from oxjax.layers.mixers.mla import MLA

MIXERS: dict[str, type[Mixer]] = {"gqa": GQA, "mla": MLA, "mamba2": Mamba2}
