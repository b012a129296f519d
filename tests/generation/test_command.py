import dataclasses
import io
import re
import sys

import pytest

import oxjax
from oxjax.console import printable
from oxjax.main import main
from tests.generation.models import hybrid
from tests.generation.test_engine import full_pass

pytestmark = pytest.mark.xdist_group("generation")

SETTINGS = {"max_tokens": 3, "seed": 1, "min_p": 0.05, "repetition_penalty": 1.5, "presence_penalty": 1}


@pytest.fixture(scope="module")
def model():
    template = "{% for m in messages %}{{ m.role[0] + m.content }}{% endfor %}>"
    return dataclasses.replace(hybrid(), tokenizer=dataclasses.replace(hybrid().tokenizer, chat_template=template))


@pytest.fixture
def cli(model, tmp_path, capsys, monkeypatch):
    oxjax.export(model, tmp_path)

    def call(*flags, stdin="", status=0):
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin) if isinstance(stdin, str) else stdin)
        settings = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
        assert main(["inference", str(tmp_path), "--dtype=float32", *settings, *flags]) == status
        return capsys.readouterr()

    return call


def answer(model, prompt):
    return oxjax.generate(model, prompt, **SETTINGS)


def test_the_loop_is_a_chat_that_remembers(model, cli):
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "a"}]
    first = answer(model, messages)
    second = answer(model, [*messages, {"role": "assistant", "content": first}, {"role": "user", "content": "b"}])
    assert first == answer(model, "sSua>")
    assert cli("--system", "S", stdin="\ufeffa\r\n\nb\nquit\nc\n").out == f"{first}\n{second}\n"
    assert cli(stdin="a").out == cli("--chat", "--prompt", "a").out == answer(model, "ua>") + "\n"
    assert cli("--no-chat", stdin="a").out == cli("--prompt", "a").out == f"a{answer(model, 'a')}\n"
    assert cli("--prompt", "a", "--stop", "x,y", "--stop", answer(model, "a")[0]).out == "a\n"
    assert "no prompt" in cli(status=2).err


def test_a_chat_that_outgrows_the_context_forgets_its_oldest_turns(model, cli):
    out, err = cli("--system", "S", "--context", "16", stdin="aaaaaaaa\nbbbbbbbb\n")
    assert out == "".join(answer(model, f"sSu{8 * letter}>") + "\n" for letter in "ab")
    assert "oldest turn" in err


def test_on_a_terminal_a_mistake_does_not_end_the_loop_and_ctrl_c_does(model, cli):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def readline(self):
            if line := super().readline():
                return line
            raise KeyboardInterrupt

    out, err = cli(stdin=Terminal("\udcff\na\n"))
    assert out == answer(model, "ua>") + "\n"
    assert "UTF-8" in err


def test_inspect_shades_each_token_by_its_loss(model, cli):
    text, entropy, loss = cli("--prompt", "The \x1bcat", "--max-tokens=0", "--inspect").out.split("\n\n")
    ids = list(text.encode())
    losses = -full_pass(model, ids)[range(len(ids) - 1), ids[1:]]
    assert loss.startswith(f"Loss in nats, from {losses.min():.2f} (white) to {losses.max():.2f} (blue):\nT")
    pale = [int(x) for x in re.findall(r"48;2;(\d+);\d+;255m", loss)]
    assert pale == pytest.approx(255 - 175 * (losses - losses.min()) / (losses.max() - losses.min()), abs=0.6)
    assert len(re.findall("48;2;255;", entropy)) == len(losses)
    assert re.sub("\x1b\\[[\\d;]+m", "", entropy).splitlines()[1] == printable(text)
