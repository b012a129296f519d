"""Chat templates, which turn a conversation into a prompt or a training document."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from oxjax.errors import UserError, first_line
from oxjax.tokenizer import Tokenizer
from oxjax.tokenizer.hf import UNKNOWN_NAME, any_of
from oxjax.tokenizer.sandbox import Sandbox

Messages = Sequence[Mapping[str, Any]]
ROLES = ("system", "user", "assistant")
# blazr's format, for a model that has no template.
PLAIN = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content or '' }}"
    "{{ m.tool_calls | tojson if m.tool_calls else '' }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
SURROGATE = re.compile("[\ud800-\udfff]")
_sandbox = Sandbox()


def render(tokenizer: Tokenizer, messages: Messages, variables: Mapping[str, Any] | None = None) -> str:
    given = {"tools": None, "documents": None, "add_generation_prompt": True, **(variables or {}), "messages": messages}
    try:
        return _sandbox.render(tokenizer.chat_template or PLAIN, tokenizer.roles | given)
    except jinja2.TemplateError as error:
        raise UserError(f"the model's chat template does not take these messages: {first_line(error)}") from None


def chat_ids(
    tokenizer: Tokenizer,
    messages: Messages,
    start_ids: Sequence[int] | None = None,
    *,
    add_generation_prompt: bool = True,
    variables: Mapping[str, Any] | None = None,
) -> list[int]:
    """Tokenizes a conversation. Only the template can produce a special token: in a message, its name stays text.

    A template writes its own BOS. Without one, `start_ids` come first, which are by default the tokenizer's.
    A whole conversation, without `add_generation_prompt`, may have any roles and keys. The template also gets
    `variables`, such as `tools`.
    """
    if not isinstance(messages, Sequence) or not messages:
        raise UserError("a prompt is text, or a list of at least one message")
    messages = [_checked(message, add_generation_prompt) for message in messages]
    if taken := {"messages", "add_generation_prompt"} & set(variables or ()):
        raise UserError(f"{min(taken)} is not one of a template's own variables: give it beside them")
    special = tokenizer.codec.special
    names = _names(tuple(special))
    given = names.escape(variables or {}) | {"add_generation_prompt": add_generation_prompt}
    parts = [names.restore(x) for x in names.pattern.split(render(tokenizer, names.escape(messages), given))]
    # A tokenizer may treat the spaces beside a special token in its own way, so its reading of the whole comes first.
    ids = tokenizer.encode("".join(parts), special=True)
    marks = {special[name] for name in names.known}
    if [token for token in ids if token in marks] != [special[name] for name in parts[1::2]]:
        ids = [token for i, x in enumerate(parts) for token in ([special[x]] if i % 2 else tokenizer.encode(x))]
    if tokenizer.chat_template:
        return ids
    return [*(tokenizer.start_ids if start_ids is None else start_ids), *ids]


def ends_turns_with_eos(tokenizer: Tokenizer) -> bool:
    """Returns whether the chat template writes EOS inside a conversation, so that EOS need not end a document."""
    if not tokenizer.chat_template:
        return False
    messages = [{"role": role, "content": "Hello"} for role in ("user", "assistant") * 2]
    eos = tokenizer.roles["eos_token"]
    try:
        text = render(tokenizer, messages, {"add_generation_prompt": False})
    except UserError:  # It wants other messages, so only its source can tell.
        return "eos_token" in tokenizer.chat_template or eos in tokenizer.chat_template
    return eos in text.partition("Hello")[2].rpartition("Hello")[0]


def _checked(message: Any, is_prompt: bool) -> Mapping[str, Any]:
    """Returns the message, with a content that came in parts as one text."""
    valid = isinstance(message, Mapping) and isinstance(message.get("role"), str)
    if not valid or (is_prompt and (message["role"] not in ROLES or "content" not in message)):
        raise UserError(f"a message has a role ({', '.join(ROLES)}) and a content")
    if is_prompt and not all(isinstance(x, str) for x in message.values()):
        raise UserError("a message's content must be text, in valid UTF-8")
    if isinstance(parts := message.get("content"), list) and all(isinstance(x, Mapping) and "type" in x for x in parts):
        if not all(isinstance(part.get("text"), str) for part in parts):
            raise UserError("a message's content has a part that is not text")
        return {**message, "content": "\n".join(part["text"] for part in parts)}
    return message


class _Names:
    """Hides special tokens' names from a template, by a surrogate for the first letter. No valid text has one."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.pattern = any_of(names)
        self.known = [name for name in names if not UNKNOWN_NAME.fullmatch(name)]
        self._starts = re.compile(f"(?s)(?={self.pattern.pattern}).")
        self._halves = {name[:i] for name in names for i in range(1, len(name))}
        self._longest = max(map(len, names))
        self._escapes = {letter: chr(0xD800 + i) for i, letter in enumerate({name[0] for name in names})}
        self._letters = {escape: letter for letter, escape in self._escapes.items()}

    def escape(self, value: Any) -> Any:
        """Escapes all the strings in `value`, and half a name at the end of one, which more text could complete."""
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(x) for key, x in value.items()}
        if not isinstance(value, str):
            return [self.escape(x) for x in value] if isinstance(value, list | tuple) else value
        if SURROGATE.search(value):
            raise UserError("a message's content must be text, in valid UTF-8")
        if self.pattern.search(value):
            value = self._starts.sub(lambda found: self._escapes[found[0]], value)
        end = len(value.rstrip())
        for i in range(max(0, end - self._longest), end):
            if value[i] in self._escapes and value[i:end] in self._halves:
                value = value[:i] + self._escapes[value[i]] + value[i + 1 :]
        return value

    def restore(self, text: str) -> str:
        return SURROGATE.sub(lambda found: self._letters.get(found[0], "\ufffd"), text)


_names = functools.lru_cache(16)(_Names)
