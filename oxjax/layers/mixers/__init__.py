"""The layers that move information between tokens, by the name of their config section."""

from oxjax.layers.mixers.base import Mixer
from oxjax.layers.mixers.gdn2 import GDN2
from oxjax.layers.mixers.gqa import GQA
from oxjax.layers.mixers.mamba1 import Mamba1
from oxjax.layers.mixers.mamba2 import Mamba2
from oxjax.layers.mixers.mamba3 import Mamba3
from oxjax.layers.mixers.mla import MLA

MIXERS: dict[str, type[Mixer]] = {
    "gqa": GQA,
    "mla": MLA,
    "mamba1": Mamba1,
    "mamba2": Mamba2,
    "mamba3": Mamba3,
    "gdn2": GDN2,
}
