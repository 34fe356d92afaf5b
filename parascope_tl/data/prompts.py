"""Prompts and conversations from a file, and prompts that a chat model writes from passages."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..defaults import PASSAGES
from ..errors import ParascopeError, loading
from ..files.tables import MissingColumnError, Record, as_text, read_table
from ..text.codec import Message, Prompt, as_messages
from .chat import ChatModel, quoted

_PASSAGE_CHARACTERS = 3000
# It has no worked example, because small models copy one whatever the passage says.
_REQUEST = """Passage: {passage}

In one sentence, ask a journalist for an article, essay or other piece of prose on the subject of this passage. \
Mention a title, a few loose topics and the number of paragraphs. Your sentence must start with "Write"."""


def read_prompts(path: str | Path) -> Iterator[Prompt]:
    """Read prompts or conversations from a file.

    Args:
        path: A table with a `prompt` or a `messages` column, and perhaps `system` and `prefill`. Or a text file with
            a prompt on each line.
    """
    rows = read_table(path, ["prompt"], converters=_CONVERTERS, columns={"prompt": ["prompt", "messages"]})
    return (_prompt_of(row["prompt"], row, f"{path}, row {number}") for number, row in enumerate(rows, start=1))


def read_texts(path: str | Path) -> Iterator[tuple[Prompt, str]]:
    """Read texts from a file, each as a pair of its prompt (which may be empty) and itself.

    Args:
        path: A table with a `text` column and perhaps the columns of `read_prompts`. Or a table whose `messages` end
            with the assistant's text. Or a text file with a text on each line.
    """
    rows = read_table(
        path, ["text"], converters=_CONVERTERS | {"text": _as_prompt}, columns={"text": ["text", "messages"]}
    )
    for number, row in enumerate(rows, start=1):
        place, text = f"{path}, row {number}", row["text"]
        messages = text if isinstance(text, list) else row.get("messages") or []
        if messages and messages[-1]["role"] == "assistant":
            yield _prompt_of(messages[:-1] or "", row, place), messages[-1]["content"]
        elif isinstance(text, str):
            yield _prompt_of(row.get("prompt") or messages or "", row, place), text
        else:
            raise ParascopeError(
                f"{place}: the last message is not the assistant's. Add the reply, or a `text` column."
            )


def read_conversations(path: str | Path) -> list[Prompt]:
    """As `read_prompts`, but the file may also be one conversation, with a `role` and a `content` in each row."""
    try:
        return list(read_prompts(path))
    except MissingColumnError as error:
        try:
            rows = list(read_table(path, ["role", "content"], converters={"content": _as_content}))
        except MissingColumnError:
            raise error from None
    return [as_messages([{"role": row["role"], "content": row["content"]} for row in rows])]


def conversation(prompt: Prompt, system: str = "", prefill: str = "") -> Prompt:
    """The prompt after a system message and before the start of its reply, if either is given."""
    if not (system or prefill):
        return prompt
    if not prompt:
        raise ParascopeError("A system prompt or a prefilled reply needs a message of the user's. Give a prompt.")
    messages = as_messages(prompt)
    if system and messages[0]["role"] == "system":
        raise ParascopeError("The conversation has a system message already. Give only one.")
    if prefill and messages[-1]["role"] == "assistant":
        raise ParascopeError("The conversation ends with the start of a reply already. Give only one.")
    before, after = {"role": "system", "content": system}, {"role": "assistant", "content": prefill}
    return [before] * bool(system) + messages + [after] * bool(prefill)


def set_apart(prompt: Prompt, chat: bool) -> Prompt:
    """With no chat template to end it, a prompt would run into the text that follows."""
    return prompt if chat or not prompt or not isinstance(prompt, str) else f"{prompt}\n\n"


def _prompt_of(prompt: Prompt, row: Record, place: str) -> Prompt:
    try:
        return conversation(prompt, row.get("system", ""), row.get("prefill", ""))
    except ParascopeError as error:
        raise ParascopeError(f"{place}: {error}") from None


def _as_prompt(cell: Any) -> Prompt:
    """A CSV cell holds a conversation as JSON."""
    is_json = isinstance(cell, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content)["']""", cell)
    return _as_messages(cell) or "" if is_json or isinstance(cell, list) else as_text(cell)


def _as_messages(cell: Any) -> list[Message]:
    advice = 'Make it a list of messages in JSON, as in [{"role": "user", "content": "Hello"}].'
    try:
        items = json.loads(cell.strip() or "[]") if isinstance(cell, str) else cell or []
    except json.JSONDecodeError:
        raise ValueError(advice) from None
    if not (isinstance(items, list) and all(isinstance(item, dict) and item.get("role") for item in items)):
        raise ValueError(advice)
    if any(item.get("tool_calls") for item in items):
        raise ValueError("Tool calls are not read. Write each into its message's `content`.")
    return as_messages([{"role": str(item["role"]), "content": _as_content(item.get("content"))} for item in items])


def _as_content(content: Any) -> str:
    """OpenAI's format also has a list of parts."""
    parts = content if isinstance(content, list) else [{"text": content}]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise ValueError("Give each message a `content` that is text alone.")
    return "".join(part["text"] for part in parts)


def _as_prefill(cell: Any) -> str:
    """White space at its end is kept, because it changes what the model writes next."""
    return cell if isinstance(cell, str) and cell.strip() else as_text(cell)


_CONVERTERS = {"messages": _as_messages, "prompt": _as_prompt, "system": as_text, "prefill": _as_prefill}


def stream_rows(dataset: str, columns: Sequence[str], split: str = "train", **options: str) -> Iterator[dict[str, Any]]:
    """A hub dataset's rows that fill `columns`, without downloading it whole."""
    import datasets

    advice = (
        "Check its name, and run `hf auth login` if it is gated. One that needs a loading script cannot be read: "
        "export it to a file."
    )
    with loading("dataset", dataset, advice, (Exception,)):  # scripts, streams and parsers each fail in their own way
        for row in datasets.load_dataset(dataset, split=split, streaming=True, **options):
            if missing := [column for column in columns if column not in row]:
                raise ParascopeError(f"{dataset} has no `{missing[0]}` column, only {list(row)}. Export it to a file.")
            if all(row[column] not in (None, "") for column in columns):
                yield row


def stream_passages(dataset: str = PASSAGES) -> Iterator[str]:
    """A hub dataset's texts, without downloading it whole.

    Args:
        dataset: A Hugging Face name or a folder. Its `train` split needs a `text` column.
    """
    return (row["text"] for row in stream_rows(dataset, ["text"]))


def prompts_from_passages(chat: ChatModel, passages: Sequence[str]) -> list[str | None]:
    """Have a chat model write a prompt for each passage.

    Args:
        chat: The writer.
        passages: It reads the first 3,000 characters of each.

    Returns:
        A prompt for each, or None where the model gave none.
    """
    requests = [_REQUEST.format(passage=quoted(passage[:_PASSAGE_CHARACTERS])) for passage in passages]
    return chat.ask(requests, _request_in, max_tokens=160)


def _request_in(reply: str) -> str | None:
    lines = (line.strip().strip('"*') for line in reply.splitlines())
    return next((line for line in lines if line.startswith("Write ")), None)
