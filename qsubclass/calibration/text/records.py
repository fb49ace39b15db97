"""Finds the text or the conversation in a Python object, and puts a conversation into words."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

_FIELDS = ("text", "messages", "conversations", "content", "prompt", "sentence", "document", "body")
_CALLS = ("tool_calls", "function_call")
_OTHER_SPELLINGS = ("text", "parts", "value", "message")  # of "content"
_ASKED = ("prompt", "question", "instruction", "query", "problem", "input")
_ANSWERED = ("completion", "response", "answer", "output", "solution", "chosen", "target")
_BESIDE = ("system", "context")

Record = str | list[Mapping]


class Verbatim(str):
    """Text that has its own line endings, so that none is added."""


class Exchange(list):
    """A question and its answer, from fields of their own. They need no chat template."""


def records_in(source: Any, field: str | None) -> Iterator[tuple[str, Record]]:
    """Each record of an iterable, or of one column of a dict or data frame, after its place."""
    if isinstance(source, Mapping) or (hasattr(source, "columns") and hasattr(source, "keys")):
        names = list(source.keys())
        picked = [names[index] for index in pick_fields(names, field, "the calibration data")]
        columns = [source[name] for name in picked]
        if isinstance(columns[0], str | Mapping) or _is_conversation(columns[0]):  # a row
            columns = [[cell] for cell in columns]
        rows = zip(*columns, strict=True)
        source = (
            (dict(zip(picked, row, strict=True)) for row in rows) if columns[1:] else columns[0]
        )
    for index, item in enumerate(source):
        yield f"item {index}", record_of(item, field, f"item {index}")


def record_of(item: Any, field: str | None, where: str) -> Record:
    """The text or conversation in a string, a list of messages or a dict."""
    if isinstance(item, Mapping):
        names = [list(item)[index] for index in pick_fields(list(item), field, where)]
        if names[1:]:
            return _exchange({_plain(name): record_of(item[name], None, where) for name in names})
        item = item[names[0]]
    item = item.tolist() if hasattr(item, "tolist") else item  # a data frame's cell
    if item is None or item == [] or item != item:  # NaN is an empty cell
        return ""
    if isinstance(item, str):
        return item
    if isinstance(item, list) and all(isinstance(message, Mapping) for message in item):
        return [_message(message, where) for message in item]
    raise ValueError(f"{where} holds {item!r:.60}, which is neither text nor a list of messages")


def _exchange(parts: dict[str, Record]) -> Record:
    turns: list[Mapping] = []
    for name, part in parts.items():
        role = "assistant" if name in _ANSWERED else "system" if name == "system" else "user"
        if not isinstance(part, str):
            turns += part
        elif turns and turns[-1]["role"] == role and part:
            turns[-1] = {"role": role, "content": f"{turns[-1]['content']}\n\n{part}"}
        elif part:
            turns.append({"role": role, "content": part})
    return Exchange(turns) if turns else ""


def _plain(name: object) -> str:
    return str(name).strip().casefold()


def _pair(names: list[Any]) -> list[int]:
    """The positions of a question's fields and then of its answer's, if there are both."""
    plain = list(map(_plain, names))
    asked, answered = ([plain.index(n) for n in kind if n in plain] for kind in (_ASKED, _ANSWERED))
    if not (asked and answered) or {"text", "messages", "conversations"} & set(plain):
        return []
    return [*(plain.index(name) for name in _BESIDE if name in plain), *asked, *answered]


def matches(names: list[Any], field: str | None) -> list[int]:
    """Positions of the names that may hold the text. "text" wins over the other usual names."""
    plain = list(map(_plain, names))
    wanted = [_plain(field)] if field else ["text"] if "text" in plain else _FIELDS
    return (not field and _pair(names)) or [i for i, name in enumerate(plain) if name in wanted]


def pick_fields(names: list[Any], field: str | None, where: str) -> list[int]:
    """The position of the text; or those of a question and its answer."""
    found = matches(names, field)
    if len(found) == 1 or (not field and _pair(names)):
        return found
    wanted = repr(field) if field else "the text"
    cause = "several fields could be" if found else "no field is named as"
    raise ValueError(f"{where}: {cause} {wanted}; name the field to read among {names!r:.200}")


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(one, Mapping) and ("role" in one or "from" in one) for one in value
    )


def _message(message: Mapping, where: str) -> Mapping:
    if "role" in message:
        wordless = "content" in message or any(map(message.get, _CALLS))
        if message.get("content") or (wordless and not any(map(message.get, _OTHER_SPELLINGS))):
            return {**message, "content": _spelt_out(message.get("content") or "", where)}
    elif "from" in message and "value" in message:  # ShareGPT's spelling
        roles = {"human": "user", "gpt": "assistant"}
        return {"role": roles.get(message["from"], message["from"]), "content": message["value"]}
    raise ValueError(
        f'{where} has a message without "role" and "content"; its fields are {list(message)!r:.200}'
    )


def _spelt_out(content: Any, where: str) -> Any:
    """With the words of each part under "text", where chat templates look for them."""
    if not isinstance(content, list):
        return content
    parts = []
    for part in content:
        if (
            isinstance(part, Mapping)
            and str(part.get("type")).endswith("text")
            and not part.get("text")
        ):
            words = [value for key, value in part.items() if key != "type" and value]
            if len(words) > 1 or not all(isinstance(value, str) for value in words):
                raise ValueError(
                    f'{where} has a part without "text"; its fields are {list(part)!r:.200}'
                )
            part = {"type": "text", "text": "".join(words)}
        parts.append(part)
    return parts


def render(messages: list[Mapping], tokenizer: Any, where: str) -> str:
    """A conversation through the chat template. Warns of a turn that the template leaves out."""
    template = getattr(tokenizer, "chat_template", None)
    if not template and isinstance(messages, Exchange):
        return "\n".join(text for one in messages for text in _texts(one["content"], where))
    if not template:
        raise ValueError(
            f"{where} is a conversation, but the tokenizer has no chat template: use an "
            "instruction-tuned model's tokenizer, or plain text"
        )
    if not any(word in str(template) for word in ("'text'", '"text"', ".text")):
        # It knows no lists of parts, and would print one as Python does.
        messages = [{**one, "content": "".join(_texts(one["content"], where))} for one in messages]
    try:
        text: str = tokenizer.apply_chat_template(messages, tokenize=False)
    except Exception as error:  # a template raises Jinja's errors, or any of Python's
        raise ValueError(f"{where}: the chat template refuses this conversation: {error}") from None
    for message in messages:
        # Templates drop an assistant's earlier reasoning, and write a tool's result as JSON.
        texts = (
            () if message["role"] in ("assistant", "tool") else _texts(message["content"], where)
        )
        if not all(one.strip() in text for one in texts):
            warnings.warn(
                f"the chat template leaves out or rewrites messages of role {message['role']!r}",
                stacklevel=1,
            )
    return text


def _texts(content: Any, where: str) -> Iterable[str]:
    """The words of a message, whose content may be a list of parts."""
    if not isinstance(content, list):
        return [str(content or "")]
    if not all(isinstance(part, str) or {"text", "type"} & set(part) for part in content):
        raise ValueError(f'{where} has a "content" whose parts have neither "text" nor "type"')
    return [part if isinstance(part, str) else part.get("text") or "" for part in content]
