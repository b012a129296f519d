"""A run saves its config with absolute paths, so that it means the same from any directory."""

from dataclasses import replace
from pathlib import Path

from oxjax.config.loading import presets
from oxjax.config.schema import Config
from oxjax.names import RANDOM, is_hub_id, is_hub_model, is_tokenizer_name


def with_absolute_paths(config: Config) -> Config:
    """Names that are no paths stay: Hub ids, presets, built-in tokenizers, and a template's own text."""

    def located(paths: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(path if paths == (RANDOM,) or is_hub_id(path) else _absolute(path) for path in paths)

    data, model = config.data, config.init.path
    name, template = config.tokenizer.path, config.tokenizer.chat_template
    if model and not is_hub_model(model) and (model not in presets() or Path(model).is_dir()):
        model = _absolute(model)
    if name and not is_tokenizer_name(name) and not is_hub_id(name):
        name = _absolute(name)
    if template and "{" not in template:
        template = _absolute(template)
    prepared = data.prepared and _absolute(data.prepared)
    store = config.diloco.local_dir and _absolute(config.diloco.local_dir)
    return replace(
        config,
        diloco=replace(config.diloco, local_dir=store),
        init=replace(config.init, path=model),
        workdir=config.workdir and _absolute(config.workdir),
        data=replace(data, paths=located(data.paths), val_paths=located(data.val_paths), prepared=prepared),
        tokenizer=replace(config.tokenizer, path=name, chat_template=template),
    )


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())
