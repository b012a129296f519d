"""What `--resume` and krill's `train.resume` ask for."""

import dataclasses
from pathlib import Path

from oxjax.config.importers.krill import RESUME
from oxjax.config.loading import Loaded
from oxjax.config.schema import Config, InitConfig
from oxjax.errors import UserError
from oxjax.files import saved_steps

SPELLINGS = RESUME | {"never": "never"}


def apply_resume(loaded: Loaded, flag: str | None) -> tuple[Config, str]:
    """The config, and how to resume in its own run folder."""
    config, workdir = loaded.config, Path(loaded.config.workdir or "").expanduser()
    if flag is None:
        return config, loaded.translation.resume
    if mode := SPELLINGS.get(flag.lower()):
        return config, mode

    run, step = _find_checkpoint(flag)
    if run == workdir.resolve():
        if step not in (None, max(_steps(run))):
            raise UserError(f"--resume {flag} is not the run's latest checkpoint: give another --workdir to branch off")
        return config, "local"
    if any(name.startswith("init.") for name in loaded.translation.overrides):
        raise UserError(f"--resume {flag} and --config.init both say where to start: keep one")
    init = InitConfig(path=str(run), checkpoint=None if step is None else str(step), state=True)
    return dataclasses.replace(config, init=init), "auto"


def _steps(run: Path) -> list[int]:
    return saved_steps(run / "checkpoints")


def _find_checkpoint(flag: str) -> tuple[Path, int | None]:
    """`flag` is a run folder, its checkpoints/, or one step in there."""
    path = Path(flag).expanduser().resolve()
    if not flag or not path.exists():
        raise UserError(f"--resume {flag!r} must be auto, local, remote, never, or a run folder that exists")
    if _steps(path):
        return path, None
    if path.name == "checkpoints" and _steps(path.parent):
        return path.parent, None
    if path.parent.name == "checkpoints" and path.name.isdecimal():
        return path.parents[1], int(path.name)
    weights = [path] if path.suffix == ".safetensors" else list(path.glob("*.safetensors"))
    if any(file.name != "model.safetensors" for file in weights):
        raise UserError(
            f"--resume {flag}: oxidizr's weight files hold no optimiser state, and its Mamba layers compute "
            "other functions than the papers': start from a folder that it has packed with --from, or train afresh"
        )
    if weights:
        raise UserError(f"--resume {flag} has weights only: start from them with --from")
    raise UserError(f"--resume {flag} holds no oxjax checkpoint: give a run folder, or its checkpoints/STEP")
