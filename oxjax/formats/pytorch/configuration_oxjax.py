"""The settings of a model that oxjax trained."""

from types import SimpleNamespace
from typing import Any

from transformers import PreTrainedConfig


class OxjaxConfig(PreTrainedConfig):
    """The architecture is `oxjax["model"]`. Only the vocabulary and its tying come from transformers' own fields."""

    model_type = "oxjax"
    keys_to_ignore_at_inference = ["cache", "past_key_values"]  # noqa: RUF012

    def __init__(self, oxjax: dict[str, Any] | None = None, **fields: Any) -> None:
        self.oxjax = oxjax
        super().__init__(**fields)

    def architecture(self) -> SimpleNamespace:
        if not self.oxjax:
            raise ValueError('the config has no "oxjax" section: load that of an export, with from_pretrained')
        return _sections(self.oxjax["model"])


def _sections(fields: dict[str, Any]) -> SimpleNamespace:
    return SimpleNamespace(**{name: _sections(x) if isinstance(x, dict) else x for name, x in fields.items()})
