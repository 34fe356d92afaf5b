"""One interface to a chat model, whether it runs here or behind an OpenAI-compatible server."""

import json
import logging
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import TypeVar

from tqdm.auto import tqdm

from .. import processes
from ..errors import ParascopeError, require_positive
from ..files.cache import Cache
from ..scope import Scope

Parsed = TypeVar("Parsed")
Replies = Iterator[tuple[str, str | None]]

_CHUNK = 256
_log = logging.getLogger(__name__)


def quoted(text: str) -> str:
    """A text as one JSON string, in which it can neither end its quotes nor spell a special token."""
    return json.dumps(text, ensure_ascii=False).replace("<", "\\u003c").replace("[", "\\u005b")


class ChatModel(ABC):
    """Answers greedily, so that a reply can be kept in `cache` and used again."""

    def __init__(self, identity: Sequence[str], cache: str | Path | None) -> None:
        self._identity = list(identity)
        self._cache = None if cache is None else Cache(cache)

    def ask(
        self, prompts: Sequence[str], parse: Callable[[str], Parsed | None], max_tokens: int = 256
    ) -> list[Parsed | None]:
        """Each prompt's parsed reply. None marks a failure, which is not cached, so a later call tries again."""
        parsed: dict[str, Parsed | None] = {}
        for prompt in dict.fromkeys(prompts) if self._cache else ():
            if self._cache and (reply := self._cache.get([self._identity, max_tokens, prompt])) is not None:
                parsed[prompt] = parse(reply)
        processes.wait()  # so that all have looked in the cache before any adds to it
        waiting = [prompt for prompt in dict.fromkeys(prompts) if prompt not in parsed]
        replies = self._replies(waiting, max_tokens)
        for prompt, reply in tqdm(replies, total=len(waiting), desc="asking", unit="reply", delay=1, leave=False):
            parsed[prompt] = None if reply is None else parse(reply)
            if self._cache and parsed[prompt] is not None:
                self._cache.put([self._identity, max_tokens, prompt], reply)
        return [parsed[prompt] for prompt in prompts]

    @abstractmethod
    def _replies(self, prompts: Sequence[str], max_tokens: int) -> Replies:
        """Each prompt with its reply, in any order."""


class LocalChat(ChatModel):
    def __init__(self, scope: Scope, cache: str | Path | None = None) -> None:
        super().__init__([scope.identity.fingerprint, scope.tokenizer.chat_template], cache)
        self.scope = scope

    def _replies(self, prompts: Sequence[str], max_tokens: int) -> Replies:
        tokens = {prompt: self.scope.codec.encode_chat(prompt) for prompt in prompts}
        fitting = [prompt for prompt in prompts if len(tokens[prompt]) + max_tokens <= self.scope.model.cfg.n_ctx]
        if too_long := tokens.keys() - set(fitting):
            _log.warning("%d prompts do not fit the chat model's context, and count as failed.", len(too_long))
        yield from ((prompt, None) for prompt in too_long)
        for start in range(0, len(fitting), _CHUNK):
            chunk = fitting[start : start + _CHUNK]
            replies = self.scope.generate([tokens[prompt] for prompt in chunk], max_tokens=max_tokens, temperature=0.0)
            yield from zip(chunk, (reply.text for reply in replies), strict=True)


class ServerChat(ChatModel):
    """`key_variable` names the environment variable that holds the server's key. No key is sent without it."""

    def __init__(
        self,
        url: str,
        model: str,
        *,
        key_variable: str | None = None,
        concurrency: int = 8,
        retries: int = 4,
        timeout: float = 120.0,
        cache: str | Path | None = None,
    ) -> None:
        import openai  # it takes a second, which no local model should wait for

        require_positive(concurrency=concurrency)
        require_safe_server(url, key_variable)
        super().__init__([url, model], cache)
        self.url, self.model, self.concurrency = url, model, concurrency
        self._was_reached = False
        key = os.environ[key_variable].strip() if key_variable else "none"
        self._client = openai.OpenAI(base_url=url, api_key=key, max_retries=retries, timeout=timeout)

    def _replies(self, prompts: Sequence[str], max_tokens: int) -> Replies:
        if processes.count() == 1:
            yield from self._own_replies(prompts, max_tokens)
            return
        # Each is asked once, so that every process has the same replies and the same failures.
        for start in range(0, len(prompts), _CHUNK):
            yield from processes.joined(
                list(self._own_replies(processes.share(prompts[start : start + _CHUNK]), max_tokens))
            )

    def _own_replies(self, prompts: Sequence[str], max_tokens: int) -> Replies:
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            futures = {pool.submit(self._reply, prompt, max_tokens): prompt for prompt in prompts}
            yield from ((futures[future], future.result()) for future in as_completed(futures))
        finally:
            pool.shutdown(cancel_futures=True)

    def _reply(self, prompt: str, max_tokens: int) -> str | None:
        import openai

        # No message quotes the server, which may echo the key.
        try:
            completion = self._client.chat.completions.create(
                model=self.model, messages=[{"role": "user", "content": prompt}], max_tokens=max_tokens, temperature=0
            )
            self._was_reached = True
            reply = completion.choices[0].message.content
            return reply if isinstance(reply, str) else None
        except (openai.AuthenticationError, openai.PermissionDeniedError, openai.NotFoundError) as error:
            raise ParascopeError(
                f"{self.url} answered {error.status_code} for the model {self.model!r}. Check the URL (it usually "
                "ends in /v1), the model's name, and the variable that holds the key."
            ) from None
        except (openai.OpenAIError, ValueError, TypeError, LookupError, AttributeError) as error:
            if type(error) is openai.APIConnectionError and not self._was_reached:
                raise ParascopeError(
                    f"Cannot connect to {self.url}. Check the URL, and that the server is up."
                ) from None
            _log.warning("A request to %s failed (%s), and is counted.", self.url, type(error).__name__)
            return None


def require_safe_server(url: str | None, key_variable: str | None) -> None:
    """Both are saved with a run's settings, so neither may be the key itself."""
    if url is not None and not re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[^?#\s]*)?", url):
        raise ParascopeError(
            "Give the server as a plain URL such as http://localhost:8000/v1, with no password or query. "
            "A key goes in an environment variable."
        )
    if key_variable and not os.environ.get(key_variable):
        raise ParascopeError("The key variable is not set. Give the name of an environment variable, not the key.")
