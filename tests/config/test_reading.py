import re
from pathlib import Path

import pytest

from oxjax import UserError, load_config
from tests.config.samples import KRILL, MAMBA, OLEANDER, OXIDIZR, write

VARIANTS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "code fence": lambda text: f"```yaml\n{text}\n```\n".encode(),
    "quoted numbers": lambda text: re.sub(r"(?m): ([\d.]+)(,?)$", r': "\1"\2', text).encode(),
    "exponents": lambda text: re.sub(r"(?m): (\d+)(,?)$", r": \g<1>0e-1\2", text.replace(": 0\n", ": 0.0\n")).encode(),
    "capitals": lambda text: re.sub(r"\b(pico|full|gdn2|gqa|bf16)\b", lambda word: word[0].upper(), text).encode(),
}


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_variants_read_as_the_clean_file(variant):
    for document, changes in ((OXIDIZR, MAMBA | {"model.dtype": "bf16"}), (KRILL, {}), (OLEANDER, {})):
        path = write(document, changes)
        clean = load_config(path)
        path.write_bytes(variant(path.read_text()))
        assert load_config(path) == clean


@pytest.mark.parametrize(
    ("encoding", "prompt"),
    [("cp1251", "Однажды"), ("cp1250", "Zażółć gęślą jaźń"), ("cp1252", "Il était une fois"), ("gbk", "从前有座山")],
)
def test_a_few_words_decide_the_encoding(encoding, prompt, caplog):
    text = f"train:\n  seq_len: 8\n  batch_size: 2\nmodel:\n  hidden_size: 32\nsample:\n  prompt: {prompt}\n"
    Path("a.yaml").write_bytes(text.encode(encoding))
    assert load_config("a.yaml").sample.prompt == prompt
    assert "a.yaml is read as " in caplog.text


def test_a_name_may_have_joiners_but_no_line_break():
    name = "Tudu \U0001f469\u200d\U0001f52c"
    assert load_config(write(OXIDIZR, {"model.name": name})).export.model_name == name
    with pytest.raises(UserError, match="must be one line"):
        load_config(write(OXIDIZR, {"model.name": "a\nb"}))


def test_yaml_does_not_guess_at_numbers_or_dates():
    path = write(OXIDIZR)
    text = path.read_text().replace("dir: out", "dir: 2025-01-02").replace("log_interval: 5", "log_interval: 010")
    path.write_bytes(f"# Café\n{text}".encode("cp1252"))
    config = load_config(path)
    assert (config.workdir, config.log.every) == ("2025-01-02", 10)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.yaml", b"model:\n  num_heads: 1\n  num_heads: 2\n", r"line 3, .*num_heads. is given more"),
        ("a.yaml", b"datasets:\n- {path: a, path: b}\n", r"line 2, .*path. is given more than once"),
        ("a.json", b'{"hf": {"push": true, "push": false}}', "push is given more than once"),
        ("a.json", b'{"train": {"seq_len": 8,}}', "is not valid JSON"),
        ("a.json", b'// Mine\n{"a": 1}', "is not valid JSON"),
        ("a.json", b"[1]", "must hold a JSON object"),
        ("a.json", b'{"format_version": 99}', "upgrade oxjax"),
        ("a.yaml", b"model:\n\tnum_heads: 1\n", "line 2, is not valid YAML: YAML takes spaces, not tabs"),
        ("a.yaml", b"model: !!python/object/apply:os.getcwd []\n", "is not valid YAML"),
        ("a.yaml", b"model: &a\n  again: *a\n", "is not a config"),
        ("a.yaml", b"", "is not a config"),
        ("a.txt", b"Once upon a time", "is not a config"),
        ("a.bin", bytes(range(256)), "is not a config"),
        ("a.py", b"x = 1\nx.y\n", "a.py, line 2: AttributeError"),
        ("a.py", b"", "must define get_config"),
    ],
)
def test_broken_files(name, contents, message):
    Path(name).write_bytes(contents)
    with pytest.raises(UserError, match=message):
        load_config(name)
