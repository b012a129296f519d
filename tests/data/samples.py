"""Documents, and the ways to store and read them."""

import json
import random
from pathlib import Path

import numpy as np

from oxjax.config_loader import Source
from oxjax.data.corpus import prepare_corpus

# Tiny random models, and what transformers 5.27.1 gives on the data beside them. The first has ChatML, whose end of
# turn is also its EOS, and the second adds a BOS.
CHAT, WITH_BOS = (Path(__file__).parent / "models" / name for name in ("chat", "with_bos"))
EOS = 256  # Of the tokenizer "bytes".
AWKWARD = [
    "the ",
    " ",
    "   ",
    "\t",
    "\n",
    "\r\n",
    "\0",
    "\ufeff",
    "▁",
    "e\u0301",
    "👩‍🔬",
    "漢字",
    "12",
    "ﬁ",
    "I'll",
    "x.",
]
AWKWARD += ["<unk>", "</s>", "<|endoftext|>", "<|user|>"]
WORDS = ["tête-à-tête", "“so”", '"quoted"', "a,b;c", "€5", "one\ntwo", "tab\there", "back\\slash", "<unk>", "NA", "[1]"]


def awkward_texts(count, parts=AWKWARD, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(parts, k=rng.randrange(12))) for _ in range(count)]


def stories(count, seed=0):
    """Distinct, and all within Windows-1252."""
    rng = random.Random(seed)
    return [f"Story {seed}.{i}: " + " ".join(rng.choices(WORDS, k=rng.randrange(1, 30))) for i in range(count)]


def write(name, content, **how):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content) if isinstance(content, bytes) else path.write_text(content, **{"encoding": "utf-8"} | how)
    return path


def json_lines(values, column="text"):
    return "".join(json.dumps({"id": i, column: x}, ensure_ascii=False) + "\n" for i, x in enumerate(values))


def corpus_of(*paths, seq_len=16, tokenizer="bytes", **data):
    fields = {f"data.{name}": value for name, value in ({"paths": list(paths), "val_tokens": 0} | data).items()}
    return prepare_corpus(Source(None).load(fields | {"tokenizer.path": tokenizer, "train.seq_len": seq_len}).config)


def ids_of(source):
    return source.stream.read(0, len(source.stream)).ids


def texts_of(source):
    ids = ids_of(source)
    assert ids[-1] == EOS
    return [bytes(part[:-1].tolist()).decode() for part in np.split(ids, np.flatnonzero(ids == EOS)[:-1] + 1)]


def documents_of(source):
    """The ids of each document, by the stored boundaries."""
    ids, ends, _ = source.stream.read(0, len(source.stream))
    return [part.tolist() for part in np.split(ids, np.flatnonzero(ends) + 1) if len(part)]


def read(*paths, **data):
    return texts_of(corpus_of(*paths, **data).sources[0])


def counts_of(corpus):
    return {fate: tuple(count.values()) for fate, count in corpus.sources[0].parts[0].manifest["counts"].items()}


def shards_in(folder):
    return {path.name: path.read_bytes() for path in sorted(Path(folder).glob("*.bin"))}
