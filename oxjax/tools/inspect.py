"""The output of `inspect-dataset`: document counts and lengths, and the first sequences token by token."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from oxjax.console import printable
from oxjax.data.corpus import Corpus, TokenizedSource
from oxjax.data.shards import Shards
from oxjax.tokenizer import Tokenizer

MAX_MEASURED = 100_000_000  # The first so many tokens of a source give its document lengths and bytes per token.
PERCENTILES = {"min": 0, "p10": 10, "median": 50, "p90": 90, "max": 100}
YELLOW, BLUE, MAGENTA = 33, 34, 35


def statistics(corpus: Corpus) -> dict[str, Any]:
    """Returns the object that `--json` prints."""
    tokenizer = corpus.tokenizer
    sources = []
    for i, (source, train) in enumerate(zip(corpus.sources, corpus.train.parts, strict=True)):
        held_out = corpus.held_out.parts[i].num_tokens
        unused = len(source.stream) - train.num_tokens - held_out
        use = {"train": train.num_tokens, "validation": held_out, "unused": unused}
        sources.append(_source_statistics(source, tokenizer) | {"rows": len(train), "use": use})
    return {
        "vocab_size": tokenizer.vocab_size if tokenizer else corpus.vocab_size,
        "tokenizer_sha256": tokenizer.sha256 if tokenizer else None,
        "seq_len": corpus.train.seq_len,
        "sources": sources,
        "validation": _source_statistics(corpus.validation, tokenizer) if corpus.validation else None,
    }


def _source_statistics(source: TokenizedSource, tokenizer: Tokenizer | None) -> dict[str, Any]:
    measured = min(MAX_MEASURED, len(source.stream))
    stats = {
        "name": source.name,
        "tokens": len(source.stream),
        "counts": {str(part.path): part.manifest["counts"] for part in source.parts if isinstance(part, Shards)},
        "measured_tokens": measured,
    }
    if tokenizer is None:
        return stats | {"bytes_per_token": None, "document_tokens": None}
    ends = [np.array([-1])]
    size = start = 0
    for ids, is_last, _ in source.stream.blocks(measured):
        ends.append(start + np.flatnonzero(is_last))
        size += int(tokenizer.byte_counts[ids].sum())
        start += len(ids)
    lengths = np.diff(np.concatenate(ends))
    spread = {name: int(np.percentile(lengths, p, method="nearest")) for name, p in PERCENTILES.items() if len(lengths)}
    return stats | {"bytes_per_token": size / max(1, measured), "document_tokens": spread or None}


def describe(stats: dict[str, Any]) -> Iterator[str]:
    tokenizer = f"tokenizer {stats['tokenizer_sha256'][:12]}" if stats["tokenizer_sha256"] else "no tokenizer"
    yield f"Vocabulary of {stats['vocab_size']:,}, {tokenizer}"
    for source in filter(None, [*stats["sources"], stats["validation"]]):
        yield f"\n{'Source' if 'use' in source else 'Validation'} {source['name']}: {source['tokens']:,} tokens"
        for folder, counts in source["counts"].items():
            yield f"  In {folder}\n  {'':<22}{'documents':>14}{'tokens':>18}"
            for key, count in counts.items():
                label = key if key in ("read", "kept") else f"dropped: {key}"
                yield f"  {label:<22}{count['documents']:>14,}{count['tokens']:>18,}"
        if use := source.get("use"):
            yield (
                f"  {source['rows']:,} sequences of {stats['seq_len']:,} take {use['train']:,} tokens; "
                f"{use['validation']:,} are held out, and {use['unused']:,} are left over"
            )
        scope = f", in the first {source['measured_tokens']:,}" if source["measured_tokens"] < source["tokens"] else ""
        if spread := source["document_tokens"]:
            yield f"  Tokens in a document{scope}: " + ", ".join(f"{name} {n:,}" for name, n in spread.items())
        if source["bytes_per_token"]:
            yield f"  Bytes per token{scope}: {source['bytes_per_token']:.2f}"


def show_tokens(ids: list[int], tokenizer: Tokenizer | None, colour: bool) -> str:
    """Writes `text(id)`: special tokens in yellow, text in blue, and tokens that share a character in magenta."""
    if tokenizer is None:
        return " ".join(map(str, ids))
    special = set(tokenizer.codec.special.values())
    shown, group = [], []
    for i, token in enumerate(ids):
        group.append(token)
        if i + 1 < len(ids) and b"\x80" <= tokenizer.spellings[ids[i + 1]][:1] < b"\xc0":  # A continuation byte.
            continue
        text = b"".join(tokenizer.spellings[one] for one in group).decode(errors="replace")
        text = printable(text).replace("\n", "\\n").replace("\t", "\\t")
        code = MAGENTA if len(group) > 1 else YELLOW if token in special else BLUE
        shown.append((f"\x1b[{code}m{text}\x1b[0m" if colour else text) + f"({','.join(map(str, group))})")
        group = []
    return "".join(shown)
