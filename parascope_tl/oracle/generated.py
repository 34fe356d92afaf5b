"""Training data made by rule, so that an oracle can be trained with no download. It is plain, and so is easy."""

import random
from collections.abc import Iterator
from itertools import islice, product

from .tasks import Task, wording

_TASKS = ("tense", "sentiment", "gender", "topic", "number", "question")
_TEXTS = 1000


def generated_tasks(seed: int = 0) -> list[Task]:
    sentences = _sentences(random.Random(seed))
    return [
        Task.of(name, ({"text": text, "label": labels[name]} for text, labels in islice(labelled, _TEXTS)))
        for name in _TASKS
        if (labelled := (own for own in sentences if own[1][name]))
    ]


def generated_passages(seed: int = 0) -> Iterator[str]:
    sentences = (text for text, _ in _sentences(random.Random(f"passages {seed}")))
    return iter(lambda: " ".join(islice(sentences, 4)), "")


def generated_instructions(seed: int = 0) -> Iterator[dict[str, str]]:
    """Rows of system-prompt QA. Each instruction has two parts, and each part is asked about."""
    parts, rng = wording()["generated"], random.Random(seed)
    kinds = list(parts["instructions"].values())
    pairs = [(first, second) for first, second in product(kinds, kinds) if first is not second]
    settings = [
        (pair, values, request)
        for pair in pairs
        for values in product(*(kind["values"] for kind in pair))
        for request in parts["requests"]
    ]
    for pair, values, request in rng.sample(settings, len(settings)):
        system = " ".join(kind["instruction"].format(value) for kind, value in zip(pair, values, strict=True))
        for kind, value in zip(pair, values, strict=True):
            answer = f"{value.capitalize()}."
            yield {"system": system, "prompt": request, "question": rng.choice(kind["questions"]), "answer": answer}


def _sentences(rng: random.Random) -> Iterator[tuple[str, dict[str, str]]]:
    parts, seen = wording()["generated"], set[str]()
    while True:
        who = rng.choice(["female", "male", "plural", "plural"])
        labels = {
            "tense": rng.choice(["past", "present"]),
            "sentiment": rng.choice(["positive", "negative"]),
            "topic": rng.choice(list(parts["topics"])),
            "question": rng.choice(["question", "statement"]),
            "number": "plural" if who == "plural" else "singular",
            "gender": "" if who == "plural" else who,
        }
        subject, (plain, singular, past) = rng.choice(parts[who]), rng.choice(parts["verbs"]).split()
        thing = f"the {rng.choice(parts[labels['sentiment']])} {rng.choice(parts['topics'][labels['topic']])}"
        verb, helper = (past, "Did") if labels["tense"] == "past" else (plain, "Do")
        if (labels["tense"], labels["number"]) == ("present", "singular"):
            verb, helper = singular, "Does"
        rest = f"{thing} {rng.choice(parts['places'])}"
        text = (
            f"{helper} {subject} {plain} {rest}?" if labels["question"] == "question" else f"{subject} {verb} {rest}."
        )
        if text not in seen or len(seen) > 100 * _TEXTS:
            seen.add(text)
            yield text[0].upper() + text[1:], labels
