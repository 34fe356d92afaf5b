import shutil
from functools import cache

import pandas as pd
import pytest
import tiny
import transformer_lens
import transformers
from hypothesis import HealthCheck, settings
from reference import Reference

import parascope_tl as pt
from parascope_tl.cli import main
from parascope_tl.defaults import SMALL_MODEL

settings.register_profile(
    "seeded", derandomize=True, max_examples=25, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()

MODEL_CLASSES = ["bridge", *(["hooked"] if "HookedTransformer" in vars(transformer_lens) else [])]


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return cache(lambda family, seed=0, **more: tiny.save_model(family, tmp_path_factory.mktemp(family), seed, **more))


@pytest.fixture(scope="session", params=list(tiny.FAMILIES))
def family(request):
    return request.param


@pytest.fixture(scope="session", params=[pytest.param(name, marks=pytest.mark.model_class) for name in MODEL_CLASSES])
def model_class(request):
    return request.param


@pytest.fixture(scope="session")
def load(model_class, folder_of):
    """Makes a Scope that no other test shares."""

    def fresh(family, **more):
        if model_class == "hooked":
            return pt.Scope(tiny.load_hooked(family, folder_of(family, **more)))
        return pt.Scope.load(folder_of(family, **more), device="cpu", dtype="float32")

    return fresh


@pytest.fixture(scope="session")
def scope(load, family):
    """Each family in each model class."""
    return load(family)


@pytest.fixture(scope="session")
def reference_of(folder_of):
    return cache(lambda family: Reference(folder_of(family)))


@pytest.fixture(scope="session")
def reference(reference_of, family):
    return reference_of(family)


@pytest.fixture(scope="session")
def llama(folder_of):
    """For what does not depend on the family or class."""
    return pt.Scope.load(folder_of("llama"), device="cpu", dtype="float32")


@pytest.fixture(scope="session")
def asker(folder_of):
    """A Llama whose tokenizer has the oracle's placeholder."""
    return pt.Scope.load(folder_of("llama", placeholder=True), device="cpu", dtype="float32")


@pytest.fixture(scope="session")
def trained(asker, tmp_path_factory):
    """What `parascope-tl train` leaves."""
    root, model = tmp_path_factory.mktemp("trained"), asker.identity.name
    texts = [
        {"prompt": f"{n} {word}", "text": "\n\n".join(part * 3 for part in story) + f" {n}"}
        for n in range(14)
        for word, story in tiny.STORIES.items()
    ]
    pd.DataFrame(texts).to_csv(root / "texts.csv", index=False)
    data = ["--texts", root / "texts.csv", "--test", "0.3", "--validation", "0.2", "--keep-stream"]
    helpers = [
        "--encoder",
        shutil.copytree(tiny.save_embedder(root, seed=1), root / "encoder"),
        "--autoencoder-model",
        model,
    ]
    sizes = ["--autoencoder-tokens", "8", "--oracle-tokens", "8", "--question-texts", "4"]
    main(["train", "--model", model, "--device", "cpu", *map(str, [*data, *helpers, *sizes, "--out", root / "out"])])
    return pt.Trained(root / "out")


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    return pt.Embedder(tiny.save_embedder(tmp_path_factory.mktemp("embedder")), "cpu")


@pytest.fixture(scope="session")
def smol():
    return pt.Scope.load(SMALL_MODEL, device="cpu", dtype="float32")


@pytest.fixture(scope="session")
def corpus(llama, tmp_path_factory):
    """Each prompt ends in a word that decides what the two paragraphs say. A number tells the texts apart."""
    texts = [
        (f"{number} {word}", f"{first}\n\n{second} {number}")
        for number in range(25)
        for word, (first, second) in tiny.STORIES.items()
    ]
    return pt.write_corpus(
        llama, texts, tmp_path_factory.mktemp("corpus"), layers=range(3), test=0.2, validation=0.2, shard_size=40
    )


@pytest.fixture(autouse=True)
def random_text_is_on_topic(request, monkeypatch):
    """A random model's paragraphs are on no topic, so experiments would refuse them."""
    if not request.node.get_closest_marker("checks_topics"):
        target = "parascope_tl.analysis.topic_pairs._are_nearer_another_topic"
        monkeypatch.setattr(target, lambda embedder, texts: [False] * len(texts))
