"""Other trainers' configs. Each format is a module with a NAME, its dotted KEYS, and `translate`."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from oxjax.compat import krill, oleander, oxidizr
from oxjax.compat.translation import Translation, leaves
from oxjax.config.fields import flatten
from oxjax.config.schema import FIELDS


def recognise(document: Mapping[str, Any]) -> ModuleType | None:
    """The format that knows the most keys, so that a misspelt one does not mislead. None is the native format."""
    keys = {key for key, _ in flatten(document)}
    best = max((oxidizr, krill, oleander), key=lambda format: len(keys & format.KEYS))
    return best if "format_version" not in document and len(keys & best.KEYS) > len(keys & FIELDS.keys()) else None


def translate(format: ModuleType, document: Mapping[str, Any], overrides: Mapping[str, Any]) -> Translation:
    translation = Translation(format.NAME, dict(leaves(document, format.KEYS)), overrides)
    format.translate(translation)
    return translation
