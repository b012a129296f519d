"""A text on a terminal, with each token's background showing how unsure the model was, and then how surprised."""

import codecs
import re
from collections.abc import Sequence

from oxjax.console import printable
from oxjax.generation.sampling import Scored
from oxjax.tokenizer import Tokenizer


def coloured(tokenizer: Tokenizer, scores: Sequence[Scored]) -> str:
    """Both measures are of the prediction for a token, so the first has neither."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    texts = [printable(decoder.decode(tokenizer.spellings[s.id], i == len(scores))) for i, s in enumerate(scores, 1)]
    entropies, losses = [s.entropy for s in scores], [None if s.logprob is None else -s.logprob for s in scores]
    return _shaded("Entropy", "red", texts, entropies) + "\n" + _shaded("Loss", "blue", texts, losses)


def _shaded(title: str, colour: str, texts: list[str], values: list[float | None]) -> str:
    known = [value for value in values if value is not None] or [0.0]
    low, high = min(known), max(known)

    def shade(text: str, value: float | None) -> str:
        if value is None:
            return text
        pale = round(255 - 175 * (value - low) / (high - low or 1))  # Black stays legible on the deepest.
        rgb = f"255;{pale};{pale}" if colour == "red" else f"{pale};{pale};255"
        return re.sub(".+", lambda line: f"\x1b[38;2;0;0;0m\x1b[48;2;{rgb}m{line[0]}\x1b[0m", text)

    return f"\n{title} in nats, from {low:.2f} (white) to {high:.2f} ({colour}):\n" + "".join(map(shade, texts, values))
