"""The files of a run, by name."""

from dataclasses import dataclass
from pathlib import Path

from oxjax import checkpoint
from oxjax.config import Config, load_config
from oxjax.errors import UserError
from oxjax.tokenizer import Tokenizer


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config_file(self) -> Path:
        return self.path / "config.json"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def export(self) -> Path:
        return self.path / "export"

    def config(self) -> Config:
        if not self.config_file.is_file():
            raise UserError(f"{self.path} has checkpoints, but its config.json is missing")
        return load_config(self.config_file)

    def latest(self) -> checkpoint.Progress | None:
        steps = checkpoint.saved_steps(self.checkpoints)
        return checkpoint.read_progress(self.checkpoints, steps[-1]) if steps else None

    def find(self, which: str) -> checkpoint.Progress:
        """`which` is "latest", "best", "final", "cpt" or a step."""
        latest, steps = self.latest(), checkpoint.saved_steps(self.checkpoints)
        if latest is None:
            raise UserError(f"{self.path} has no checkpoint yet")
        final = latest.step if latest.step >= latest.total_steps else None
        names = {
            "latest": latest.step,
            "best": latest.best_step,
            "final": final,
            "cpt": max(latest.cpt_steps, default=None),
        }
        names |= {str(step): step for step in steps}
        available = {name: step for name, step in names.items() if step in steps}
        if which not in available:
            raise UserError(f"{self.path} has no checkpoint {which!r}: choose from {', '.join(available)}")
        return checkpoint.read_progress(self.checkpoints, available[which])


def load_tokenizer(folder: Path, sha256: str | None) -> Tokenizer | None:
    """The tokenizer in a run or export folder, which must be the one that the weights were trained with."""
    if sha256 is None:
        return None
    tokenizer = Tokenizer.load(folder)
    if tokenizer.sha256 != sha256:
        raise UserError(f"the tokenizer in {folder} is not the one that the model was trained with: put that one back")
    return tokenizer
