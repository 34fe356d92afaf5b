import re
from collections import Counter
from itertools import combinations

import parascope_tl as pt
from parascope_tl.data.writing_prompts import builtin_prompts, prompt_kind, prompts_for_splits, topics_of

SPLITS = ("train", "validation", "test")


def test_built_in_prompts_are_many_varied_and_seeded():
    prompts = list(builtin_prompts(12_000))
    assert len(set(prompts)) > 11_500
    assert len({word for prompt in prompts for word in prompt.split()}) > 1000
    assert list(builtin_prompts(5)) == prompts[:5] != list(builtin_prompts(5, seed=1))


def test_listed_and_ordinary_prompts_alternate_and_are_told_apart():
    for split in SPLITS:
        assert [prompt_kind(prompt) for prompt in builtin_prompts(400, split=split)] == ["listed", "ordinary"] * 200


def test_no_topic_is_in_two_splits():
    topics = {split: {topic for domain in topics_of(split) for topic in domain} for split in SPLITS}
    assert not any(topics[one] & topics[other] for one, other in combinations(SPLITS, 2))
    assert min(map(len, topics.values())) >= 50


def test_a_corpus_puts_each_prompt_in_the_split_of_its_topics(scope, tmp_path):
    prompts = prompts_for_splits(train=9, test=4)
    ordinary = [prompt for prompt in prompts if prompt_kind(prompt) == "ordinary"]
    corpus = pt.write_corpus(scope, ordinary, tmp_path, max_tokens=8, temperature=1.0)
    assert Counter(map(corpus.split_of, corpus.documents())) == {"train": 4, "validation": 1, "test": 2}
    for document in corpus.documents():
        topics = [topic for domain in topics_of(corpus.split_of(document)) for topic in domain]
        assert re.search("|".join(map(re.escape, topics)), document.prompt)


def test_the_test_prompts_do_not_depend_on_how_many_are_trained_on():
    assert prompts_for_splits(0, 6) == prompts_for_splits(50, 6)[:6] == list(builtin_prompts(6, split="test"))
