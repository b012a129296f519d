"""A model with its weights and tokenizer: what generation, evaluation and export take."""

from dataclasses import dataclass, field

from oxjax.model import Model
from oxjax.params import Params
from oxjax.tokenizer import Tokenizer


@dataclass(frozen=True, eq=False)
class TrainedModel:
    model: Model
    params: Params = field(repr=False)
    tokenizer: Tokenizer | None  # None after training on bare token ids.
    seq_len: int  # Of training.
    doc_masking: bool
    step: int

    @property
    def separator(self) -> int | None:
        """The token after which a row starts afresh, as it did in training."""
        return self.tokenizer.eos_id if self.tokenizer and self.doc_masking else None
