"""The chat model that the options name."""

from pathlib import Path

from ..data.chat import ChatModel, LocalChat, ServerChat
from .common import load_scope
from .options import Chatting


def load_chat(options: Chatting, model: str, cache: Path) -> ChatModel:
    if options.server is None:
        return LocalChat(load_scope(options, model), cache)
    return ServerChat(
        options.server, model, key_variable=options.key_variable, concurrency=options.concurrency, cache=cache
    )
