"""`parascope-tl prompts`."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from ..data.prompts import prompts_from_passages, read_prompts, read_texts, stream_passages
from ..data.writing_prompts import builtin_prompts
from ..errors import ParascopeError, require_positive
from ..files.atomic import write_json_lines
from .chatting import load_chat
from .common import cache_beside, require_json_lines
from .options import Prompts, PromptSettings

_DOCUMENTS = 2400
_CHUNK = 1024


def run(options: Prompts) -> None:
    require_json_lines(options.out)
    write_prompts(options, options.out)
    print(f"Prompts: {options.out}")


def write_prompts(options: PromptSettings, path: Path) -> None:
    write_json_lines(path, ({"prompt": prompt} for prompt in make_prompts(options, cache_beside(path))))


def check_prompt_settings(options: PromptSettings) -> None:
    require_positive(documents=options.documents)
    if not options.writer and (options.passages or options.dataset != PromptSettings.dataset):
        raise ParascopeError("Passages need a chat model to turn them into prompts. Name one with --writer.")
    if options.writer and options.prompts:
        raise ParascopeError("--prompts and --writer both give the prompts. Drop one of them.")


def make_prompts(options: PromptSettings, cache: Path) -> Iterator[str]:
    check_prompt_settings(options)
    if options.prompts:
        return islice(read_prompts(options.prompts), options.documents)
    if options.writer:
        return _written_prompts(options, options.writer, cache)
    return builtin_prompts(options.documents or _DOCUMENTS, options.seed)


def _written_prompts(options: PromptSettings, writer: str, cache: Path) -> Iterator[str]:
    if options.passages:
        passages = islice((text for _, text in read_texts(options.passages)), options.documents)
    else:
        passages = islice(stream_passages(options.dataset), options.documents or _DOCUMENTS)
    chat, asked, written = load_chat(options, writer, cache), 0, 0
    while chunk := list(islice(passages, _CHUNK)):
        prompts = [prompt for prompt in prompts_from_passages(chat, chunk) if prompt]
        asked, written = asked + len(chunk), written + len(prompts)
        yield from prompts
    if not written:
        raise ParascopeError(f"{writer} gave no prompt for any of {asked} passages. Check it, or use a larger model.")
    print(f"{writer} wrote {written} prompts, and failed on {asked - written} passages.")
