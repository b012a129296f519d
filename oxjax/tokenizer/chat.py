"""Chat templates, which turn a conversation into a prompt. A template is untrusted code, so it runs in a sandbox."""

import datetime
import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from oxjax.errors import UserError, first_line
from oxjax.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, str]]
ROLES = ("system", "user", "assistant")
# blazr's format, for a model that has no template.
PLAIN = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}\n{% endfor %}<|assistant|>\n\n"


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(16)
def _compiled(template: str) -> jinja2.Template:
    """Compiles a template with the settings and helpers of transformers, for which templates are written."""
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes HTML.
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.datetime.now().strftime(form)}
    return sandbox.from_string(template)


def render(tokenizer: Tokenizer, messages: Messages) -> str:
    given: dict[str, Any] = {"messages": messages, "tools": None, "documents": None, "add_generation_prompt": True}
    try:
        return _compiled(tokenizer.chat_template or PLAIN).render(tokenizer.roles | given)
    except Exception as error:  # A template can raise anything.
        raise UserError(f"the model's chat template does not take these messages: {first_line(error)}") from None


def chat_ids(tokenizer: Tokenizer, messages: Messages, start_ids: Sequence[int] = ()) -> list[int]:
    """Tokenizes a conversation. Only the template can produce a special token: in a message, its name stays text."""
    _check(messages)
    special = tokenizer.codec.special
    pattern, escapes = _escapes(tuple(special))
    escaped = [{key: x if key == "role" else _escape(x, special) for key, x in m.items()} for m in messages]
    text = render(tokenizer, escaped)
    restore = {ord(escape): letter for letter, escape in escapes.items()}
    parts = [part.translate(restore) for part in pattern.split(text)]
    safe = [token for i, x in enumerate(parts) for token in ([special[x]] if i % 2 else tokenizer.encode(x))]
    # A tokenizer may treat the spaces beside a special token in its own way, so its reading of the whole comes first.
    whole = tokenizer.encode("".join(parts), special=True)
    marks = set(special.values())
    ids = whole if [x for x in whole if x in marks] == [x for x in safe if x in marks] else safe
    return ids if tokenizer.chat_template else [*start_ids, *ids]


def _check(messages: Any) -> None:
    if not isinstance(messages, Sequence) or not messages:
        raise UserError("a prompt is text, or a list of at least one message")
    for message in messages:
        if not isinstance(message, Mapping) or message.get("role") not in ROLES or "content" not in message:
            raise UserError(f"a message has a role ({', '.join(ROLES)}) and a content")
        if not all(isinstance(x, str) and not re.search("[\ud800-\udfff]", x) for x in message.values()):
            raise UserError("a message's content must be text, in valid UTF-8")


@functools.lru_cache(16)
def _escapes(names: tuple[str, ...]) -> tuple[re.Pattern[str], dict[str, str]]:
    """Returns a pattern for the special tokens, and for each of their first letters a surrogate, which no text has."""
    pattern = re.compile(f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True)))})")
    return pattern, {letter: chr(0xD800 + i) for i, letter in enumerate({name[0] for name in names})}


def _escape(text: str, special: Iterable[str]) -> str:
    """Replaces the first letter of each special token, and of a half one at the end, which more text could complete."""
    names = tuple(special)
    pattern, escapes = _escapes(names)
    text = re.sub(f"(?s)(?={pattern.pattern}).", lambda found: escapes[found[0]], text)
    end = len(text.rstrip())
    for i in range(max(0, end - max(map(len, names))), end):
        if text[i] in escapes and any(name.startswith(text[i:end]) for name in names):
            text = text[:i] + escapes[text[i]] + text[i + 1 :]
    return text
