"""One interface to a chat model, whether it runs here or behind an OpenAI-compatible server."""

import json
import logging
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tqdm.auto import tqdm

from .. import processes
from ..defaults import THINKING_TOKENS
from ..errors import ParascopeError, require_positive
from ..files.cache import Cache
from ..files.hashing import known_digest
from ..scope import Scope
from ..text.boundaries import ends_in_reasoning

Parsed = TypeVar("Parsed")
Replies = Iterator[tuple[str, str | None]]

_CHUNK = 256
_FIRST_REQUESTS = 8
_REASONING_ENDS = re.compile(r"</think>|\[/THINK\]|<\|channel\|>final<\|message\|>|<channel\|>")
_RAISE_THE_LIMIT = "Raise thinking_tokens (--thinking-tokens)."
_log = logging.getLogger(__name__)


def quoted(text: str) -> str:
    """A text as one JSON string, in which it can neither end its quotes nor spell a special token."""
    return json.dumps(text, ensure_ascii=False).replace("<", "\\u003c").replace("[", "\\u005b")


def final_answer(reply: str) -> str | None:
    """What follows a thinking model's reasoning, or None if the reasoning never ends."""
    *reasoning, answer = _REASONING_ENDS.split(reply)
    return None if ends_in_reasoning(answer) else answer.lstrip() if reasoning else answer


def _shows_reasoning(reply: str) -> bool:
    return final_answer(reply) != reply


class ChatModel(ABC):
    """A model that answers prompts greedily, so that a reply can be kept and used again.

    Args:
        identity: What tells this model's replies from another's in the cache.
        cache: A folder for the replies.
    """

    def __init__(self, identity: Sequence[str], cache: str | Path | None) -> None:
        self._identity = list(identity)
        self._cache = None if cache is None else Cache(cache)
        self._is_resumed = False

    def ask(
        self, prompts: Sequence[str], parse: Callable[[str], Parsed | None], max_tokens: int = 256
    ) -> list[Parsed | None]:
        """Get an answer to each prompt. A thinking model's reasoning is no part of it.

        Args:
            prompts: Each is one user message.
            parse: Turns an answer into a result, or into None if it is unusable.
            max_tokens: The longest answer. A thinking model gets its `thinking_tokens` on top.

        Returns:
            Each prompt's result. None marks a failure, which is not cached, so a later call tries again.
        """
        parsed: dict[str, Parsed | None] = dict.fromkeys(prompts)
        identity = self._identify() if self._cache else None
        cache = None if identity is None else self._cache
        if cache:
            for prompt in parsed:
                reply = cache.get([identity, max_tokens, prompt])
                parsed[prompt] = None if reply is None or (answer := final_answer(reply)) is None else parse(answer)
        processes.wait()  # so that all have looked in the cache before any adds to it
        waiting = [prompt for prompt, result in parsed.items() if result is None]
        self._is_resumed |= len(waiting) < len(parsed)
        replies = self._replies(waiting, max_tokens)
        for prompt, reply in tqdm(replies, total=len(waiting), desc="asking", unit="reply", delay=1, leave=False):
            parsed[prompt] = None if reply is None else parse(reply)
            if cache and parsed[prompt] is not None:
                cache.put([identity, max_tokens, prompt], reply)
        return [parsed[prompt] for prompt in prompts]

    def _identify(self) -> Any:
        """None if the replies cannot be told from those of another model, and so are not cached."""
        return self._identity

    @abstractmethod
    def _replies(self, prompts: Sequence[str], max_tokens: int) -> Replies:
        """Each prompt with its final answer, in any order."""


class LocalChat(ChatModel):
    """A chat model that runs on this machine. Thinking is switched off where its template allows that.

    Args:
        scope: The model.
        cache: A folder for the replies.
        thinking_tokens: How many further tokens a model gets if it thinks before it answers.
    """

    def __init__(
        self, scope: Scope, cache: str | Path | None = None, *, thinking_tokens: int = THINKING_TOKENS
    ) -> None:
        require_positive(thinking_tokens=thinking_tokens)
        super().__init__([], cache)
        self.scope, self.thinking_tokens = scope, thinking_tokens

    def _identify(self) -> str | None:
        return known_digest(self.scope)  # its weights and hooks may have changed

    def _replies(self, prompts: Sequence[str], max_tokens: int) -> Replies:
        tokens = {prompt: self.scope.codec.encode_chat(prompt) for prompt in prompts}
        fitting = [prompt for prompt in prompts if len(tokens[prompt]) + max_tokens <= self.scope.context_length]
        if too_long := tokens.keys() - set(fitting):
            _log.warning("%d prompts do not fit the chat model's context, and count as failed.", len(too_long))
        yield from ((prompt, None) for prompt in too_long)
        for start in range(0, len(fitting), _CHUNK):
            yield from self._answers({prompt: tokens[prompt] for prompt in fitting[start : start + _CHUNK]}, max_tokens)

    def _answers(self, tokens: dict[str, list[int]], max_tokens: int) -> Replies:
        replies = self._generate(tokens, max_tokens)
        if cut := {
            prompt: tokens[prompt] for prompt, (text, is_cut) in replies.items() if is_cut and _shows_reasoning(text)
        }:
            free = self.scope.context_length - max(map(len, cut.values()))
            replies |= self._generate(cut, min(max_tokens + self.thinking_tokens, free))
        answers = {prompt: final_answer(text) for prompt, (text, _) in replies.items()}
        if unfinished := list(answers.values()).count(None):
            _log.warning("%d replies never finished thinking, and count as failed. %s", unfinished, _RAISE_THE_LIMIT)
        return iter(answers.items())

    def _generate(self, tokens: dict[str, list[int]], max_tokens: int) -> dict[str, tuple[str, bool]]:
        """Each reply, and whether the limit cut it. Where the template starts the reasoning, so does the reply."""
        codec = self.scope.codec
        start = "<think>" if ends_in_reasoning(codec.decode(codec.encode_chat("Hello"))) else ""
        replies = self.scope.generate(list(tokens.values()), max_tokens=max_tokens, temperature=0.0)
        return {
            prompt: (start + reply.text, reply.finish == "length")
            for prompt, reply in zip(tokens, replies, strict=True)
        }


class _Reply(NamedTuple):
    text: str = ""
    is_cut: bool = False
    has_reasoned: bool = False
    """Apart from the text, or within it."""


class _RequestError(Exception):
    """One request failed, and the run may go on."""

    def __init__(self, message: str, blames_prompt: bool = False) -> None:
        super().__init__(message)
        self.blames_prompt = blames_prompt


class ServerChat(ChatModel):
    """A chat model behind an OpenAI-compatible server.

    Args:
        url: The server's address, which usually ends in /v1.
        model: The model's name on that server.
        key_variable: The name of the environment variable that holds the key. No key is sent without it.
        concurrency: The most requests at one time.
        retries: How often a request is repeated after a passing fault, such as a rate limit.
        timeout: The seconds that a request may take. A thinking model gets as much again for each 1,000
            `thinking_tokens`.
        thinking_tokens: How many further tokens a model gets if it thinks before it answers.
        cache: A folder for the replies.
    """

    def __init__(
        self,
        url: str,
        model: str,
        *,
        key_variable: str | None = None,
        concurrency: int = 8,
        retries: int = 4,
        timeout: float = 120.0,
        thinking_tokens: int = THINKING_TOKENS,
        cache: str | Path | None = None,
    ) -> None:
        import openai  # it takes a second, which no local model should wait for

        require_positive(concurrency=concurrency, thinking_tokens=thinking_tokens)
        require_safe_server(url, key_variable)
        super().__init__([url, model], cache)
        self.url, self.model, self.concurrency = url, model, concurrency
        self.timeout, self.thinking_tokens = timeout, thinking_tokens
        self._key = os.environ[key_variable].strip() if key_variable else ""
        http_client = openai.DefaultHttpxClient(event_hooks={"response": [_retry_no_spent_quota]})
        self._client = openai.OpenAI(
            base_url=url, api_key=self._key or "none", max_retries=retries, http_client=http_client
        )
        # What the replies so far have shown of the server and its model.
        self._was_reached = self._has_answered = False
        self._thinks: bool | None = None
        self._refused: set[str] = set()

    def _replies(self, prompts: Sequence[str], max_tokens: int) -> Replies:
        if processes.count() == 1:
            yield from self._ask_all(prompts, max_tokens)
            return
        # Each is asked once, so that every process has the same replies and the same failures.
        for start in range(0, len(prompts), _CHUNK):
            yield from processes.joined(
                list(self._ask_all(processes.share(prompts[start : start + _CHUNK]), max_tokens))
            )

    def _ask_all(self, prompts: Sequence[str], max_tokens: int) -> Replies:
        """The first few go by themselves, so that a job in which nothing works stops early."""
        first = 0 if self._has_answered else max(_FIRST_REQUESTS, self.concurrency)
        failures = yield from self._ask_at_once(prompts[:first], max_tokens)
        # A resumed job starts with the prompts that failed before, which may fail for reasons of their own.
        if (
            failures
            and not self._has_answered
            and not (self._is_resumed and all(one.blames_prompt for one in failures))
        ):
            raise ParascopeError(f"The first {len(failures)} requests to {self.url} all failed. {failures[-1]}")
        yield from self._ask_at_once(prompts[first:], max_tokens)

    def _ask_at_once(
        self, prompts: Sequence[str], max_tokens: int
    ) -> Generator[tuple[str, str | None], None, list[_RequestError]]:
        pool, failures, logged = ThreadPoolExecutor(self.concurrency), [], set()
        try:
            futures = {pool.submit(self._answer, prompt, max_tokens): prompt for prompt in prompts}
            for future in as_completed(futures):
                try:
                    answer, self._has_answered = future.result(), True
                except _RequestError as failure:
                    if str(failure) not in logged:
                        logged.add(str(failure))
                        _log.warning("A request to %s failed, and is counted. %s", self.url, failure)
                    failures.append(failure)
                    answer = None
                yield futures[future], answer
        finally:
            pool.shutdown(cancel_futures=True)
        return failures

    def _answer(self, prompt: str, max_tokens: int) -> str:
        thinks = self._thinks
        reply = self._request(prompt, max_tokens, bool(thinks))
        if reply.is_cut and not thinks and (thinks is None or reply.has_reasoned):
            reply = self._with_time_to_think(prompt, max_tokens, reply)
        if reply.has_reasoned or not reply.is_cut:
            self._thinks = self._thinks or reply.has_reasoned
        answer = final_answer(reply.text)
        if reply.is_cut and (not answer or (self._thinks and not reply.has_reasoned)):
            raise _RequestError(f"The model was still thinking at the token limit. {_RAISE_THE_LIMIT}", True)
        if not answer:
            raise _RequestError("The reply held no answer.", True)
        return answer

    def _with_time_to_think(self, prompt: str, max_tokens: int, cut: _Reply) -> _Reply:
        """Where a template starts the reasoning, only its end is marked, so a cut reply looks like an answer."""
        try:
            whole = self._request(prompt, max_tokens, thinking=True)
        except _RequestError as failure:
            if cut.has_reasoned or not failure.blames_prompt:
                raise
            whole = _Reply()  # the context is too small for any model to think in
        if whole.has_reasoned or cut.has_reasoned:
            self._thinks = True
            return whole
        if whole.is_cut:
            return _Reply(is_cut=True)
        self._thinks = self._thinks or False
        return cut

    def _request(self, prompt: str, max_tokens: int, thinking: bool) -> _Reply:
        import openai

        refused, extra = set(self._refused), self.thinking_tokens * thinking
        options: dict[str, Any] = {} if "temperature" in refused else {"temperature": 0}
        options["max_completion_tokens" if "max_tokens" in refused else "max_tokens"] = max_tokens + extra
        try:
            response = self._client.chat.completions.with_raw_response.create(
                model=self.model,
                messages=[{"role": "user", "content": prompt}],
                timeout=self.timeout * (1 + extra / 1000),
                **options,
            )
        except openai.APIStatusError as error:
            self._was_reached = True
            if error.status_code == 400 and "output limit was reached" in error.message:
                return _Reply(is_cut=True, has_reasoned=True)
            if error.status_code in (400, 422) and (option := _refused_option(error.message)) in options:
                self._give_up(option)
                return self._request(prompt, max_tokens, thinking)
            raise self._error(error.status_code, error.body) from None
        except openai.APIConnectionError as error:
            if type(error) is openai.APIConnectionError and not self._was_reached:
                raise ParascopeError(
                    f"Cannot connect to {self.url}. Check the URL, and that the server is up."
                ) from None
            raise _RequestError(error.message) from None
        self._was_reached = True
        return self._read(response.text)

    def _give_up(self, option: str) -> None:
        if option == "temperature" and option not in self._refused:
            _log.warning(
                "%s takes no temperature, so its replies are sampled. Only the cache repeats them.", self.model
            )
        self._refused.add(option)

    def _read(self, response: str) -> _Reply:
        try:
            body = json.loads(response)
            if error := body.get("error") or body["choices"][0].get("error"):  # OpenRouter sends some with status 200
                raise self._error(error.get("code"), error)
            choice, details = body["choices"][0], (body.get("usage") or {}).get("completion_tokens_details") or {}
            message, is_cut = choice["message"], choice.get("finish_reason") == "length"
            text = message.get("content") or ""
            if isinstance(text, list):
                text = "".join(part["text"] for part in text if part["type"] == "text")
            apart = message.get("reasoning") or message.get("reasoning_content") or details.get("reasoning_tokens")
            return _Reply(text, is_cut, bool(apart) or _shows_reasoning(text) or (is_cut and not text))
        except ParascopeError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise _RequestError(f"The reply is no chat completion: {self._quote(response)}.") from None

    def _error(self, status: Any, body: Any) -> Exception:
        """A ParascopeError if no later request can do better."""
        details = body if isinstance(body, dict) else {"message": body}
        said = f"{self.url} answered {self._quote(status)}: {self._quote(details.get('message', body))}."
        if status == 402 or "insufficient_quota" in (details.get("code"), details.get("type")):
            return ParascopeError(f"{said} Add credit and run again; the cached replies are kept.")
        is_flagged = status == 403 and re.search("flagged|moderation", str(body), re.IGNORECASE)
        if status in (401, 403, 404) and not is_flagged:
            return ParascopeError(
                f"{said} Check the URL (it usually ends in /v1), the name {self.model!r}, and the variable that holds "
                "the key."
            )
        return _RequestError(said, blames_prompt=status in (400, 403, 413, 422))

    def _quote(self, message: Any) -> str:
        """A server's words on one line, without any that holds a part of the key."""
        parts = {self._key[start : start + 4] for start in range(max(1, len(self._key) - 3))} - {""}
        words = str(message)[:2000].split()
        shown = " ".join("[hidden]" if any(part in word for part in parts) else word for word in words)
        return repr(shown[:300])[1:-1].rstrip(".")


def _refused_option(message: str) -> str:
    """OpenAI's reasoning models take neither. A limit that is merely too large is no refusal of the option."""
    if not re.search("support|deprecated|only", message, re.IGNORECASE):
        return ""
    return "temperature" if "temperature" in message else "max_tokens" if "max_completion_tokens" in message else ""


def _retry_no_spent_quota(response: Any) -> None:
    """It has a rate limit's status, which the client would retry."""
    if response.status_code == 429 and b"insufficient_quota" in response.read():
        response.headers["x-should-retry"] = "false"


def require_safe_server(url: str | None, key_variable: str | None) -> None:
    """Both are saved with a run's settings, so neither may be the key itself."""
    if url is not None and not re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[^?#\s]*)?", url):
        raise ParascopeError(
            "Give the server as a plain URL such as http://localhost:8000/v1, with no password or query. "
            "A key goes in an environment variable."
        )
    if key_variable and not os.environ.get(key_variable):
        raise ParascopeError("The key variable is not set. Give the name of an environment variable, not the key.")
