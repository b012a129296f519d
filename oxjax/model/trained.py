"""A model with its weights and tokenizer: what generation, evaluation and export take."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oxjax.errors import UserError
from oxjax.model.decoder import Model
from oxjax.model.params import Params
from oxjax.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class TrainedModel:
    model: Model
    params: Params = field(repr=False)
    tokenizer: Tokenizer | None  # None after training on bare token ids.
    seq_len: int  # Of training. For a model from elsewhere, the rows to evaluate in.
    doc_masking: bool
    step: int
    run: Path | None = None  # The run folder that it came from.
    foreign: bool = False  # Trained by another program.
    context: int | None = None  # The longest text that a model from elsewhere is declared for. None: no limit is known.
    start_ids: tuple[int, ...] = ()  # What every text began with in training, such as Llama's begin token.
    stop_ids: frozenset[int] = frozenset()  # Each ends a text. The tokenizer's end-of-text is always among them.
    source: Path | None = None  # The export that it was read from.

    def __post_init__(self) -> None:
        object.__setattr__(self, "start_ids", tuple(self.start_ids))
        object.__setattr__(
            self, "stop_ids", frozenset([*self.stop_ids, *([self.tokenizer.eos_id] if self.tokenizer else [])])
        )

    def conventions(self, seq_len: int) -> dict[str, Any]:
        """The fields that still hold after more training in rows of `seq_len`, as JSON."""
        context = self.context and max(self.context, seq_len)
        return {"context": context, "start_ids": list(self.start_ids), "stop_ids": sorted(self.stop_ids)}

    def warn_beyond_context(self, seq_len: int) -> None:
        if self.context and seq_len > self.context:
            log.warning("Rows of %d tokens go beyond the %d that the model is declared for", seq_len, self.context)

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UserError("the model has no tokenizer: give the --tokenizer that made its token ids")
        return self.tokenizer

    def prompt_ids(self, text: str, *, templated: bool = False) -> list[int]:
        """A chat template spells its special tokens, any begin token included. In other text they stay text."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UserError("the prompt is not valid UTF-8") from None
        return [*(() if templated else self.start_ids), *self.require_tokenizer().encode(text, special=templated)]


def require_model(model: object) -> None:
    """A path, or the result of training, is easily passed in its place."""
    if not isinstance(model, TrainedModel):
        raise UserError(f"model is a {type(model).__name__}: give what oxjax.load_model(FOLDER) returns")
