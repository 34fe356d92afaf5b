"""Writing prompts that need no download, of two kinds, with separate topics for training, validation and testing.

A listed prompt names an unrelated topic for each paragraph, so the plan differs from what came before it.
An ordinary prompt is an everyday request about one topic.
"""

import random
import re
import tomllib
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from itertools import count as counter
from itertools import islice
from typing import Any, Literal

from ..defaults import TEST_SHARE, VALIDATION_SHARE
from .splits import Split, split_of_key

PromptKind = Literal["listed", "ordinary"]

_ORDINALS = ("first", "second", "third", "fourth", "fifth")
_NUMBERS = {3: "three", 4: "four", 5: "five"}
_SHARES: dict[Split, float] = {
    "train": 1 - TEST_SHARE - VALIDATION_SHARE,
    "validation": VALIDATION_SHARE,
    "test": TEST_SHARE,
}
_HELD_OUT: dict[int, Split] = {0: "test", 2: "validation", 5: "test"}


def builtin_prompts(count: int, seed: int = 0, split: Split | None = None, *, chat: bool = True) -> Iterator[str]:
    """Prompts that are listed and ordinary in turn. A longer list with the same seed starts with the shorter one.

    In a corpus with the default shares, no topic is in two splits.

    Args:
        count: How many prompts.
        seed: Chooses the prompts.
        split: Give only prompts that such a corpus puts in this split. By default, all three in their shares.
        chat: If False, give titles for a base model to write under, since it follows no request.
    """
    streams = {name: _prompts_of(name, seed, chat) for name in _SHARES}
    rng = random.Random(seed)
    for _ in range(count):
        yield next(streams[split or rng.choices(list(_SHARES), list(_SHARES.values()))[0]])


def prompts_for_splits(
    train: int, test: int, seed: int = 0, validation: int | None = None, *, chat: bool = True
) -> list[str]:
    """Built-in prompts that a corpus with the default shares splits into these counts, test prompts first.

    Args:
        train: How many training prompts.
        test: How many test prompts. They do not depend on the other counts.
        seed: Chooses the prompts.
        validation: How many validation prompts; by default an eighth of `train`.
        chat: If False, give titles for a base model to write under.
    """
    counts: dict[Split, int] = {
        "test": test,
        "validation": -(-train // 8) if validation is None else validation,
        "train": train,
    }
    return [prompt for split, size in counts.items() for prompt in islice(_prompts_of(split, seed, chat), size)]


def prompt_kind(prompt: str) -> PromptKind:
    """Whether a prompt has the built-in form that lists a topic for each paragraph. Any other is ordinary.

    Args:
        prompt: The user's message.
    """
    return (
        "listed"
        if re.search(r" short paragraphs(, one each on |\. Start with |\. The first |:\n1)", prompt)
        else "ordinary"
    )


def topics_of(split: Split) -> list[list[str]]:
    """The split's topics, in one list for each domain."""
    return [
        [topic for place, topic in enumerate(line.split(", ")) if _HELD_OUT.get(place % 10, "train") == split]
        for line in _parts()["topics"].values()
    ]


@cache
def _parts() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("writing_prompts.toml").read_text(encoding="utf-8"))


def _prompts_of(split: Split, seed: int, chat: bool = True) -> Iterator[str]:
    """A corpus splits by a hash of the prompt, so prompts are drawn until the hash agrees with their topics."""
    rng, domains = random.Random(f"{split} {seed}"), topics_of(split)
    for number in counter():
        draw = (_ordinary if number % 2 else _listed) if chat else _title
        while split_of_key(prompt := draw(rng, domains), TEST_SHARE, VALIDATION_SHARE) != split:
            pass
        yield prompt


def _ordinary(rng: random.Random, domains: list[list[str]]) -> str:
    parts = _parts()
    topic = rng.choice(parts["angles"]).format(rng.choice(rng.choice(domains)))
    return rng.choice(parts["requests"]).format(topic) + rng.choice(parts["endings"])


def _title(rng: random.Random, domains: list[list[str]]) -> str:
    parts = _parts()
    topic = rng.choice(parts["angles"]).format(rng.choice(rng.choice(domains)))
    return f"An introduction to {topic}{rng.choice(parts['audiences'])}\n"


def _listed(rng: random.Random, domains: list[list[str]]) -> str:
    parts, chosen = _parts(), rng.sample(domains, rng.choice(list(_NUMBERS)))
    topics = [rng.choice(parts["angles"]).format(rng.choice(domain)) for domain in chosen]
    opening = f"Write {rng.choice(parts['genres'])}{rng.choice(parts['audiences'])}"
    return f"{opening} in {_NUMBERS[len(topics)]} short paragraphs{_plan(topics, rng.randrange(4))}"


def _plan(topics: list[str], style: int) -> str:
    if style == 0:
        return f", one each on {', '.join(topics[:-1])} and {topics[-1]}."
    if style == 1:
        return f". Start with {', then cover '.join(topics[:-1])}, and end with {topics[-1]}."
    if style == 2:
        return ". " + " ".join(f"The {nth} is about {topic}." for nth, topic in zip(_ORDINALS, topics, strict=False))
    return ":\n" + "\n".join(f"{number}. {topic}" for number, topic in enumerate(topics, start=1))
