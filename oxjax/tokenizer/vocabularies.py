"""Tokenizers for models that carry none: which one an embedding's size suggests, and fitting one to it."""

import dataclasses
import json

from oxjax.errors import UserError
from oxjax.tokenizer import Tokenizer
from oxjax.tokenizer.builtin import Splintr
from oxjax.tokenizer.hf import JsonModel

# From the size that just holds end-of-text and all ordinary tokens, to the usual padding of the full one.
SIZES = {
    "bytes": (257,),
    "gpt2": (50_257, 50_304),
    "cl100k_base": range(100_258, 100_353),
    "llama3": range(128_002, 128_513),
    "deepseek_v3": range(128_815, 129_281),
    "o200k_base": range(200_000, 200_193),
}


def likely_vocabulary(rows: int | None) -> str | None:
    return next((name for name, sizes in SIZES.items() if rows in sizes), None)


def fitted(tokenizer: Tokenizer, rows: int) -> Tokenizer:
    """splintr adds special tokens after a vocabulary's own. Those that the model has no row for are left out."""
    if tokenizer.vocab_size <= rows:
        return tokenizer
    if isinstance(tokenizer.codec, Splintr) and tokenizer.eos_id < rows:
        spec = json.loads(tokenizer.codec.content)
        vocab = spec["model"]["vocab"]
        if all(x in tokenizer.codec.special or x.startswith("<|unassigned ") for x in vocab if vocab[x] >= rows):
            spec["model"]["vocab"] = {name: token for name, token in vocab.items() if token < rows}
            spec["added_tokens"] = [token for token in spec["added_tokens"] if token["id"] < rows]
            return dataclasses.replace(tokenizer, codec=JsonModel(spec))
    raise UserError(f"the tokenizer has {tokenizer.vocab_size} tokens, and the model only {rows}")
