"""For a model that no transformers architecture holds: the source in `pytorch/`, and a config that names it."""

from pathlib import Path
from typing import Any

from oxjax.config.schema import ExportConfig
from oxjax.model.trained import TrainedModel

SOURCES = sorted(Path(__file__).with_name("pytorch").glob("*_oxjax.py"))
CLASS, NAMED = "OxjaxForCausalLM", "modeling_named.py"
MODELING_FILES = (*(path.name for path in SOURCES), NAMED)
SUBCLASS = '''"""The model under its own name. transformers 5.0 copies only the files that this one imports."""

{imports}

class {name}(OxjaxForCausalLM):
    pass
'''


def class_reference(settings: ExportConfig) -> str:
    return f"{Path(NAMED).stem}.{settings.arch_name}" if settings.arch_name else f"modeling_oxjax.{CLASS}"


def modeling_config(model: TrainedModel, settings: ExportConfig) -> dict[str, Any]:
    """Beside oxjax's record, which the class reads, the keys that transformers and its tools look for."""
    cfg = model.model.cfg
    classes = {"AutoConfig": "configuration_oxjax.OxjaxConfig", "AutoModelForCausalLM": class_reference(settings)}
    return {
        "model_type": "oxjax",
        "architectures": [settings.arch_name or CLASS],
        **({"auto_map": classes} if settings.auto_map and settings.write_modeling_files else {}),
        "vocab_size": cfg.vocab_size,
        "hidden_size": cfg.hidden_size,
        "num_hidden_layers": cfg.num_layers,
        "max_position_embeddings": model.context or model.seq_len,
        "tie_word_embeddings": cfg.tie_embeddings,
        "initializer_range": cfg.init_std,
    }


def modeling_contents(settings: ExportConfig) -> dict[str, bytes]:
    """The schema lets only an identifier be `arch_name`."""
    imports = "".join(f"from .{path.stem} import *\n" for path in SOURCES)
    named = {NAMED: SUBCLASS.format(imports=imports, name=settings.arch_name).encode()} if settings.arch_name else {}
    return {path.name: path.read_bytes() for path in SOURCES} | named
