"""What `inspect-dataset` shows: the counts, the documents' lengths, and some rows token by token."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from oxjax.console import printable
from oxjax.data.corpus import Corpus, TokenizedSource
from oxjax.data.shards import Shards
from oxjax.tokenizer import Tokenizer

MEASURED = 100_000_000  # The first so many tokens of a source give its lengths and bytes per token.
PERCENTILES = {"min": 0, "p10": 10, "median": 50, "p90": 90, "max": 100}
YELLOW, BLUE, MAGENTA = 33, 34, 35


def facts(corpus: Corpus) -> dict[str, Any]:
    tokenizer, sources = corpus.tokenizer, []
    for i, (source, rows) in enumerate(zip(corpus.sources, corpus.train.parts, strict=True)):
        held_out = 0 if corpus.validation else corpus.held_out.parts[i].num_tokens
        use = {
            "train": rows.num_tokens,
            "validation": held_out,
            "unused": len(source.stream) - rows.num_tokens - held_out,
        }
        sources.append(_source_facts(source, tokenizer) | {"rows": len(rows), "use": use})
    return {
        "vocab_size": tokenizer.vocab_size if tokenizer else corpus.vocab_size,
        "tokenizer_sha256": tokenizer.sha256 if tokenizer else None,
        "seq_len": corpus.train.seq_len,
        "sources": sources,
        "validation": corpus.validation and _source_facts(corpus.validation, tokenizer),
    }


def _source_facts(source: TokenizedSource, tokenizer: Tokenizer | None) -> dict[str, Any]:
    folders = [part for part in source.parts if isinstance(part, Shards)]
    found = {
        "name": source.name,
        "tokens": len(source.stream),
        "counts": {str(part.path): part.manifest["counts"] for part in folders},
        "measured_tokens": (measured := min(MEASURED, len(source.stream))),
    }
    if tokenizer is None:
        return found | {"bytes_per_token": None, "document_tokens": None}
    ends, size, start = [np.array([-1])], 0, 0
    for ids in source.stream.blocks(measured):
        ends.append(start + np.flatnonzero(ids == tokenizer.eos_id))
        size, start = size + int(tokenizer.byte_counts[ids].sum()), start + len(ids)
    lengths = np.diff(np.concatenate(ends))
    spread = {name: int(np.percentile(lengths, p, method="nearest")) for name, p in PERCENTILES.items() if len(lengths)}
    return found | {"bytes_per_token": size / max(1, measured), "document_tokens": spread or None}


def in_words(found: dict[str, Any]) -> Iterator[str]:
    known = f"tokenizer {found['tokenizer_sha256'][:12]}" if found["tokenizer_sha256"] else "no tokenizer"
    yield f"Vocabulary of {found['vocab_size']:,}, {known}"
    for source in filter(None, [*found["sources"], found["validation"]]):
        yield f"\n{'Source' if 'use' in source else 'Validation'} {source['name']}: {source['tokens']:,} tokens"
        for folder, counts in source["counts"].items():
            yield f"  In {folder}\n  {'':<22}{'documents':>14}{'tokens':>18}"
            for fate, count in counts.items():
                label = fate if fate in ("read", "kept") else f"dropped: {fate}"
                yield f"  {label:<22}{count['documents']:>14,}{count['tokens']:>18,}"
        if use := source.get("use"):
            yield (
                f"  {source['rows']:,} rows of {found['seq_len']:,} take {use['train']:,} tokens; "
                f"{use['validation']:,} are held out, and {use['unused']:,} are left over"
            )
        scope = f", in the first {source['measured_tokens']:,}" * (source["measured_tokens"] < source["tokens"])
        if spread := source["document_tokens"]:
            yield f"  Tokens in a document{scope}: " + ", ".join(f"{name} {n:,}" for name, n in spread.items())
        if source["bytes_per_token"]:
            yield f"  Bytes per token{scope}: {source['bytes_per_token']:.2f}"


def show_tokens(ids: list[int], tokenizer: Tokenizer | None, colour: bool) -> str:
    """As `text(id)`: special tokens yellow, text blue, and tokens that share a character together in magenta."""
    if tokenizer is None:
        return " ".join(map(str, ids))
    shown, run, special = [], [], set(tokenizer.codec.special.values())
    for i, token in enumerate(ids):
        run.append(token)
        if i + 1 < len(ids) and b"\x80" <= tokenizer.spellings[ids[i + 1]][:1] < b"\xc0":  # A continuation byte.
            continue
        text = b"".join(tokenizer.spellings[one] for one in run).decode(errors="replace")
        text = printable(text).replace("\n", "\\n").replace("\t", "\\t")
        code = MAGENTA if len(run) > 1 else YELLOW if token in special else BLUE
        shown.append((f"\x1b[{code}m{text}\x1b[0m" if colour else text) + f"({','.join(map(str, run))})")
        run = []
    return "".join(shown)
