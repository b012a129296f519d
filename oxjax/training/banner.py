"""What a run says of itself before its first step."""

from oxjax.checkpoint import Progress
from oxjax.data.corpus import Corpus
from oxjax.data.loader import rows_taken
from oxjax.training import summary
from oxjax.training.clock import UNKNOWN_LENGTH
from oxjax.training.phases import phases
from oxjax.training.plan import Plan


def banner(plan: Plan, corpus: Corpus, progress: Progress, where: str) -> str:
    rows, step, bags = progress.rows, progress.step, ""
    for phase in phases(plan.config.tst, progress):
        rows += (phase.until - step) * plan.rows_per_step * phase.bag_size
        bags += f"; bags of {phase.bag_size} up to step {phase.until:,}" if phase.bag_size > 1 else ""
        step = phase.until
    rows *= (workers := plan.config.diloco.workers)
    data, minutes = plan.config.data, plan.config.train.max_minutes
    sources = [
        f"{source.name}: {part.tokens:,} tokens" + ("" if minutes else f", {count / len(part):,.2f} epochs")
        for source, part, count in zip(corpus.sources, corpus.train.parts, rows_taken(rows, data.weights), strict=True)
    ]
    ends = "documents that share a row are kept apart" if data.doc_masking else "a row is read as one document"
    ends = ends if corpus.tokenizer else "no tokenizer, so no document ends, samples or bits per byte"
    held_out = f"of {corpus.validation.name}" if corpus.validation else "held out"
    length = f"steps of {plan.tokens_per_step:,} positions" + f" on each of {workers} workers" * (workers > 1)
    if minutes:
        limit = plan.total_steps(len(corpus.train), progress)
        length = f"as many {length} as fit in {minutes:g} minutes" + f", up to {limit:,}" * (limit < UNKNOWN_LENGTH)
    else:
        length = f"{progress.total_steps:,} {length}: {rows * plan.shape[2]:,} tokens"
        length += f", {rows / len(corpus.train):,.2f} epochs{bags}"
    lines = summary.in_words(summary.plan_facts(plan)) | {
        "Data": "\n".join([*sources, f"{corpus.held_out.tokens:,} tokens {held_out} for validation; {ends}"]),
        "Length": length,
        "Run": where,
    }
    return summary.table(lines)
