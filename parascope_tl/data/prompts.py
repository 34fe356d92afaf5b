"""Writing prompts from a file, or written by a chat model from passages."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..defaults import PASSAGES
from ..errors import ParascopeError, loading
from ..files.tables import read_table
from .chat import ChatModel, quoted

_PASSAGE_CHARACTERS = 3000
# It has no worked example, because small models copy one whatever the passage says.
_REQUEST = """Passage: {passage}

In one sentence, ask a journalist for an article, essay or other piece of prose on the subject of this passage. \
Mention a title, a few loose topics and the number of paragraphs. Your sentence must start with "Write"."""


def read_prompts(path: str | Path) -> Iterator[str]:
    """Read prompts from a file.

    Args:
        path: A table with a `prompt` column, or a text file with a prompt on each line.
    """
    return (row["prompt"] for row in read_table(path, ["prompt"]))


def read_texts(path: str | Path) -> Iterator[tuple[str, str]]:
    """Read texts from a file, each as a pair of its prompt (which may be empty) and itself.

    Args:
        path: A table with a `text` column and perhaps a `prompt` column, or a text file with a text on each line.
    """
    return ((row.get("prompt", ""), row["text"]) for row in read_table(path, ["text"], ["prompt"]))


def set_apart(prompt: str, chat: bool) -> str:
    """With no chat template to end it, a prompt would run into the text that follows."""
    return prompt if chat or not prompt else f"{prompt}\n\n"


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
