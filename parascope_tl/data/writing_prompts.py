"""Writing prompts that need no download. Each moves through unrelated topics, so a plan differs from its context."""

import random
import tomllib
from collections.abc import Iterator
from importlib.resources import files
from itertools import islice

_ORDINALS = ("first", "second", "third", "fourth", "fifth")
_NUMBERS = {3: "three", 4: "four", 5: "five"}


def builtin_prompts(count: int, seed: int = 0) -> Iterator[str]:
    """`count` prompts. A longer list with the same seed starts with the shorter one."""
    parts = tomllib.loads(files(__package__).joinpath("writing_prompts.toml").read_text(encoding="utf-8"))
    domains = [topics.split(", ") for topics in parts["topics"].values()]
    rng = random.Random(seed)

    def prompt() -> str:
        chosen = rng.sample(domains, rng.choice(list(_NUMBERS)))
        topics = [rng.choice(parts["angles"]).format(rng.choice(domain)) for domain in chosen]
        opening = f"Write {rng.choice(parts['genres'])}{rng.choice(parts['audiences'])}"
        return f"{opening} in {_NUMBERS[len(topics)]} short paragraphs{_plan(topics, rng.randrange(4))}"

    return islice(iter(prompt, None), count)


def _plan(topics: list[str], style: int) -> str:
    if style == 0:
        return f", one each on {', '.join(topics[:-1])} and {topics[-1]}."
    if style == 1:
        return f". Start with {', then cover '.join(topics[:-1])}, and end with {topics[-1]}."
    if style == 2:
        return ". " + " ".join(f"The {nth} is about {topic}." for nth, topic in zip(_ORDINALS, topics, strict=False))
    return ":\n" + "\n".join(f"{number}. {topic}" for number, topic in enumerate(topics, start=1))
