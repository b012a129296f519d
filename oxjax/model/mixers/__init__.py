"""The layers that move information between tokens, by the name of their config section."""

from oxjax.model.mixers.base import Mixer
from oxjax.model.mixers.gdn2 import GDN2
from oxjax.model.mixers.gqa import GQA
from oxjax.model.mixers.mamba1 import Mamba1
from oxjax.model.mixers.mamba2 import Mamba2
from oxjax.model.mixers.mamba3 import Mamba3
from oxjax.model.mixers.mla import MLA

MIXERS: dict[str, type[Mixer]] = {
    "gqa": GQA,
    "mla": MLA,
    "mamba1": Mamba1,
    "mamba2": Mamba2,
    "mamba3": Mamba3,
    "gdn2": GDN2,
}
