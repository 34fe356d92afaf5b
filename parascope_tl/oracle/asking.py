"""`Oracle`: questions in plain language about a model's activations."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import product
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack
from weakref import WeakKeyDictionary

import einops
import pandas as pd
import torch
from huggingface_hub import snapshot_download
from jaxtyping import Float
from torch import Tensor

from ..errors import ParascopeError, loading
from ..files.outputs import check_folder
from ..hooks.activations import Activations
from ..hooks.hook_points import Layers
from ..hooks.identity import require_sites
from ..hooks.interventions import Hook
from ..scope import Scope
from ..text.sampling import SamplingOptions, shows_sampling
from .adapter import Adapter
from .answers import answer_opening, candidate_scores, is_yes_no, with_opening, without_bias
from .config import CONFIG_FILE, LAYOUT, RECORD_FILE, Combination, OracleConfig, sites_of
from .injection import Injection, Query
from .jobs import ADAPTER_FILES
from .questions import TargetVectors, at_the_end
from .tasks import YES_NO, wording

Readable = Activations | Sequence[Activations] | Float[Tensor, "*row d_model"]
Value = TypeVar("Value")

_ANSWER_TOKENS = 32
# Openings and reference states depend on the base model alone, so all its oracles share them.
_OF_BASE_MODELS: WeakKeyDictionary[Scope, dict[Hashable, Any]] = WeakKeyDictionary()


class Oracle:
    """A model that answers questions about activations. Make one with `Oracle.untrained` or `Oracle.load`.

    Args:
        scope: The base model.
        config: What the oracle reads, and how.
        adapter: Its LoRA adapter, if it was trained. The adapter is never on `scope` or `target`.
        target: The model whose activations it reads. By default the base model.
        layers: The layers that it reads. By default the middle set that `config` lists.
    """

    def __init__(
        self,
        scope: Scope,
        config: OracleConfig,
        adapter: Adapter | None = None,
        target: Scope | None = None,
        layers: Sequence[int] | None = None,
    ) -> None:
        self.config, self.adapter, self.target = config, adapter, target or scope
        self.base, self._answerer = scope, adapter.scope if adapter else scope
        ours, theirs = ((cfg.n_layers, cfg.d_model) for cfg in (scope.model.cfg, self.target.model.cfg))
        if ours != theirs:
            raise ParascopeError(
                f"The target has (layers, width) {theirs} and the oracle's model {ours}. Use a fine-tune of that model."
            )
        self.layers = config.choose(layers, scope.n_layers)
        self.injection = Injection.of(self._answerer.codec, config)
        self._scores_of_references: dict[Hashable, Any] = {}
        self._of_base = _OF_BASE_MODELS.setdefault(scope, {})

    @classmethod
    def untrained(cls, scope: Scope, *, layers: Layers = None, target: Scope | None = None) -> Self:
        """The model as its own oracle, by own-layer injection. It is at its best in `probabilities`.

        Args:
            scope: The model, with or without a chat template.
            layers: The layers to read: an index, several or a slice. By default all.
            target: A fine-tune of the model to read instead.
        """
        config = OracleConfig(
            (tuple(sorted(set(scope.hook_points.layers(layers)))),),
            scope.identity.name,
            injection="own-layer",
            yes_no_instruction=wording()["yes_no_instruction"],
            model=scope.identity,
            record={"examples": {}},
        )
        return cls(scope, config, target=target)

    @classmethod
    def load(
        cls,
        scope: Scope,
        name: str | Path,
        *,
        layers: Sequence[int] | None = None,
        target: Scope | None = None,
        base_name: str | None = None,
        revision: str | None = None,
    ) -> Self:
        """Load a saved oracle, or a released checkpoint.

        Args:
            scope: The base model.
            name: A folder or a hub name.
            layers: The layer indices, if the oracle records none or has several sets.
            target: A fine-tune of the base model to read instead.
            base_name: Which hub model `scope` holds, if it was loaded from a folder with another name.
            revision: The hub revision.
        """
        folder = _fetch(name, revision)
        config = OracleConfig.load(folder, layers)
        if config.model:
            config.model.require(scope.identity, f"The oracle {name}")
        else:
            _require_same_name(name, config.model_name or Adapter.base_name(folder), base_name or scope.identity.name)
        config.choose(layers, scope.n_layers)
        return cls(scope, config, None if config.is_untrained else Adapter.load(scope, folder), target, layers)

    def save(self, folder: str | Path) -> None:
        """Write its configuration and, if it was trained, a standard PEFT adapter.

        Args:
            folder: A new folder, or that of an oracle.
        """
        folder = Path(folder)
        if self.adapter:
            self.adapter.save(folder, LAYOUT)
        elif any((folder / name).exists() for name in (LAYOUT.manifest, *ADAPTER_FILES)):
            raise ParascopeError(f"{folder} holds an adapter or its training, which would be lost. Use another folder.")
        check_folder(folder, LAYOUT)
        self.config.save(folder)

    @property
    def sites(self) -> list[str]:
        """The hook points to capture for it."""
        return sites_of(self.layers)

    @property
    def cache_key(self) -> Any:
        """All that its answers depend on."""
        return [self.adapter or self.base, self.target, self.config, self.layers, wording()]

    def probabilities(
        self, acts: Readable, questions: str | Sequence[str], candidates: Sequence[str], *, layer: int | None = None
    ) -> pd.DataFrame:
        """Choose among candidate answers.

        Under own-layer injection the answer is opened for the model, and each candidate's score is taken relative to
        its mean over a fixed set of reference texts, which removes the question's own bias.

        Args:
            acts: Activations at `sites`, with one position a row or several, or a list of them, as from `by_input`.
                Or directions, one or a row of them.
            questions: One plain question, or several.
            candidates: Two or more answers, each a word or a short phrase.
            layer: The layer of `acts`, if those are directions.

        Returns:
            A row for each row of `acts` and question, and a column for each candidate. A row sums to 1.
        """
        questions = _as_questions(questions)
        queries = self._queries(acts, questions, layer)
        index = pd.MultiIndex.from_product(
            [range(len(queries) // len(questions)), questions], names=["row", "question"]
        )
        return pd.DataFrame(self.score(queries, candidates).numpy(), index, list(candidates))

    def p_yes(
        self, acts: Readable, questions: str | Sequence[str], *, layer: int | None = None
    ) -> Float[Tensor, "row *question"]:
        """The probability of Yes against No. An untrained oracle is weak at this: give it candidates instead.

        Args:
            acts: Activations at `sites`, or directions.
            questions: One yes/no question, or several.
            layer: The layer of `acts`, if those are directions.

        Returns:
            One probability for each row or, for a list of questions, for each row and question.
        """
        asked = [self._instructed(question) for question in _as_questions(questions)]
        yes = self.score(self._queries(acts, asked, layer), YES_NO)[:, 0]
        yes = einops.rearrange(yes, "(row question) -> row question", question=len(asked))
        return yes[:, 0] if isinstance(questions, str) else yes

    @shows_sampling(temperature=0.0, max_tokens=_ANSWER_TOKENS)
    def ask(
        self,
        acts: Readable,
        question: str,
        *,
        layer: int | None = None,
        hooks: Sequence[Hook] = (),
        **settings: Unpack[SamplingOptions],
    ) -> list[str]:
        """A free answer for each row. It gets the gist at best, and invents details.

        Args:
            acts: Activations at `sites`, or directions.
            question: A plain question.
            layer: The layer of `acts`, if those are directions.
            hooks: Further edits to the oracle's own passes.
            **settings: How to sample, as in `Scope.generate`. By default it is greedy.
        """
        if settings.get("samples", 1) != 1:
            raise ParascopeError("ask gives one answer a row. For several samples, use ask_all or confidence.")
        return list(self.ask_all(acts, [question], layer=layer, hooks=hooks, **settings).answer)

    @shows_sampling(temperature=0.0, max_tokens=_ANSWER_TOKENS)
    def ask_all(
        self,
        acts: Readable,
        questions: str | Sequence[str],
        *,
        layer: int | None = None,
        hooks: Sequence[Hook] = (),
        **settings: Unpack[SamplingOptions],
    ) -> pd.DataFrame:
        """Free answers to several questions. A row's slots are computed once for all of them.

        Args:
            acts: Activations at `sites`, or directions.
            questions: One plain question, or several.
            layer: The layer of `acts`, if those are directions.
            hooks: Further edits to the oracle's own passes.
            **settings: How to sample, as in `Scope.generate`. By default it is greedy.

        Returns:
            A table of `row`, `question`, `sample` and `answer`.
        """
        questions = _as_questions(questions)
        queries = self._queries(acts, questions, layer)
        prompts, defaults = self.injection.prompts(queries), SamplingOptions(temperature=0.0, max_tokens=_ANSWER_TOKENS)
        if not self.adapter:  # left to itself, the model says that it was given no text
            openings = [self.opening(question) for question in questions] * (len(queries) // len(questions))
            prompts = [with_opening(self.base.codec, *pair) for pair in zip(prompts, openings, strict=True)]
            defaults["stop"] = "sentence"
        replies = self._answerer.generate(
            prompts, hooks=[*self.injection.hooks(queries), *hooks], **defaults | settings
        )
        keys = product(range(len(queries) // len(questions)), questions, range(len(replies) // len(queries)))
        table = pd.DataFrame(keys, columns=["row", "question", "sample"])
        return table.assign(answer=[reply.text.strip() for reply in replies])

    @shows_sampling(samples=8, temperature=1.0, max_tokens=_ANSWER_TOKENS)
    def confidence(  # type: ignore[misc]
        self,
        acts: Readable,
        paraphrases: str | Sequence[str],
        samples: int = 8,
        *,
        layer: int | None = None,
        hooks: Sequence[Hook] = (),
        **settings: Unpack[SamplingOptions],
    ) -> pd.DataFrame:
        """How far sampled answers agree.

        Args:
            acts: Activations at `sites`, or directions.
            paraphrases: One question, or several wordings of it.
            samples: How many answers to draw for each row and wording.
            layer: The layer of `acts`, if those are directions.
            hooks: Further edits to the oracle's own passes.
            **settings: How to sample, as in `Scope.generate`. By default the temperature is 1.

        Returns:
            Each row's commonest `answer`, and the share of samples and of paraphrases that give it.
        """
        sampling: dict[str, Any] = {"samples": samples, "temperature": 1.0, **settings}
        table = self.ask_all(acts, paraphrases, layer=layer, hooks=hooks, **sampling)
        table["plain"] = table.answer.map(lambda text: " ".join(re.findall(r"\w+", text.casefold())))
        rows = []
        for _, answers in table.groupby("row"):
            best = _commonest(answers.plain)
            rows.append(
                {
                    "answer": answers.answer[answers.plain == best].iloc[0],
                    "among_samples": (answers.plain == best).mean(),
                    "among_paraphrases": (answers.groupby("question").plain.agg(_commonest) == best).mean(),
                }
            )
        return pd.DataFrame(rows).rename_axis("row")

    def opening(self, question: str) -> str:
        """The words that open the answer, such as "The writer feels". The model writes them from the question alone.

        Args:
            question: A plain question.
        """
        return self._cached(self._of_base, question, lambda: answer_opening(self.base, question))

    def score(self, queries: Sequence[Query], candidates: Sequence[str]) -> Float[Tensor, "query candidate"]:
        """As `probabilities`, where each row has a question of its own.

        Args:
            queries: Each holds vectors, their layers and a question.
            candidates: Two or more answers.
        """
        if self.config.injection == "released":
            return self._scores(queries, candidates).softmax(dim=1)
        if is_yes_no(candidates):  # the references are not half yes and half no, so they would add a bias
            instructed = [Query(query.vectors, query.layers, self._instructed(query.question)) for query in queries]
            return self._scores(instructed, candidates).softmax(dim=1)
        probabilities = torch.empty(len(queries), len(candidates))
        for layers, question in dict.fromkeys((query.layers, query.question) for query in queries):
            rows = [row for row, query in enumerate(queries) if (query.layers, query.question) == (layers, question)]
            scores = self._scores([queries[row] for row in rows], candidates, self.opening(question))
            probabilities[rows] = without_bias(scores, self._reference_scores(layers, question, candidates))
        return probabilities

    def _scores(
        self, queries: Sequence[Query], candidates: Sequence[str], opening: str = ""
    ) -> Float[Tensor, "query candidate"]:
        return candidate_scores(
            self._answerer,
            self.injection.prompts(queries),
            candidates,
            lambda rows: self.injection.hooks([queries[row] for row in rows]),
            opening=opening,
            any_case=self.config.injection == "own-layer",
        )

    def _reference_scores(
        self, layers: Combination, question: str, candidates: Sequence[str]
    ) -> Float[Tensor, "text candidate"]:
        queries = [Query(states[list(layers)], layers, question) for states in self._reference_states()]
        key = (layers, question, tuple(candidates))
        return self._cached(
            self._scores_of_references, key, lambda: self._scores(queries, candidates, self.opening(question))
        )

    def _reference_states(self) -> Float[Tensor, "text layer 1 d_model"]:
        """The base model's. A fine-tune's own would cancel whatever it has changed in every text."""

        def capture() -> Tensor:
            vectors = TargetVectors(self.base, range(self.base.n_layers))
            ends = [at_the_end(self.base.codec, text) for text in wording()["references"]]
            vectors.fill(ends, progress=False)
            return torch.stack([vectors.of(end, vectors.layers) for end in ends])

        return self._cached(self._of_base, None, capture)

    def _cached(self, cache: dict[Hashable, Any], key: Hashable, make: Callable[[], Value]) -> Value:
        """Nothing is kept from a model with hooks on it, or used again once its weights have changed."""
        if (model := self.base.identity).edits:
            return make()
        if (model, key) not in cache:
            cache[model, key] = make()
        return cache[model, key]

    def _instructed(self, question: str) -> str:
        return self.config.yes_no_instruction + question.removeprefix(self.config.yes_no_instruction)

    def _queries(self, acts: Readable, questions: Sequence[str], layer: int | None) -> list[Query]:
        parts: Any = acts if isinstance(acts, list | tuple) else [acts]
        if all(isinstance(part, Activations) for part in parts) != (layer is None):
            raise ParascopeError("Pass either Activations, or a tensor of directions with their layer, as layer=12.")
        if layer is None:
            layers, vectors = self.layers, [row for part in parts for row in self._captured(part)]
        else:
            layers = self.config.choose(self.target.hook_points.layers(layer), self.target.n_layers)
            vectors = list(self._directions(torch.as_tensor(acts), layers))
        if not vectors:
            raise ParascopeError("The oracle needs at least one row of activations.")
        return [Query(row, layers, question) for row in vectors for question in questions]

    def _captured(self, acts: Activations) -> Float[Tensor, "row layer position d_model"]:
        if not acts.model.matches(self.base.identity):
            try:
                acts.model.require(self.target.identity, "The capture")
            except ParascopeError as error:
                raise ParascopeError(f"{error} For a fine-tuned model, pass target= to the oracle.") from None
        require_sites(self.sites, acts.sites, "The oracle", "the capture")
        vectors = einops.rearrange([acts[site] for site in self.sites], "layer row at d -> row layer at d")
        if acts.is_difference:
            return self._along(vectors.float(), self.layers)
        _require_directions(vectors, self.sites)
        return vectors

    def _directions(self, directions: Float[Tensor, "*row d_model"], layers: Combination) -> Float[Tensor, "row 1 1 d"]:
        width = self.target.model.cfg.d_model
        if directions.ndim not in (1, 2) or directions.shape[-1] != width:
            raise ParascopeError(
                f"Directions need the shape ({width},) or (rows, {width}), not {tuple(directions.shape)}."
            )
        return self._along(
            einops.rearrange(torch.atleast_2d(directions.detach()).float(), "row d -> row 1 1 d"), layers
        )

    def _along(
        self, vectors: Float[Tensor, "row layer position d_model"], layers: Combination
    ) -> Float[Tensor, "row layer position d_model"]:
        """A direction is no state. So a typical state is moved along it, as far as real states lie from that one.

        A row's vectors all get one factor, so that a layer or token which hardly differs stays typical.
        """
        if self.config.injection == "released":  # which injects only a direction in any case
            _require_directions(vectors, sites_of(layers))
            return vectors
        states = self._reference_states()[:, list(layers)].to(vectors)
        distances = (states - states.mean(dim=0)).norm(dim=-1).median(dim=0).values
        sizes = einops.reduce(vectors.norm(dim=-1) / distances, "row layer position -> row 1 1 1", "max")
        _require_directions(sizes, ["every site" if len(layers) > 1 else sites_of(layers)[0]])
        return states.mean(dim=0) + vectors / sizes

    def __repr__(self) -> str:
        layers = "all layers" if len(self.layers) == self.target.n_layers else f"layers {list(self.layers)}"
        return f"Oracle({'' if self.adapter else 'untrained, '}{layers} of {self.target.model.cfg.model_name})"


def base_model_of(oracle: str | Path) -> str:
    """The name of the model that a saved oracle was made for."""
    folder = _fetch(oracle)
    name = OracleConfig.load(folder).model_name if (folder / RECORD_FILE).exists() else Adapter.base_name(folder)
    if not name:
        raise ParascopeError(f"The oracle {oracle} does not name its base model. Give that with --model.")
    return name


def _as_questions(questions: str | Sequence[str]) -> list[str]:
    questions = [questions] if isinstance(questions, str) else list(questions)
    if not questions or not all(isinstance(question, str) and question.strip() for question in questions):
        raise ParascopeError("The oracle needs at least one question, and each must be text that is not blank.")
    return questions


def _require_directions(vectors: Float[Tensor, "row layer position d_model"], sites: Sequence[str]) -> None:
    for row, layer, _ in (~vectors.isfinite().all(dim=-1) | ~vectors.any(dim=-1)).nonzero().tolist():
        raise ParascopeError(f"Row {row} has a zero or NaN vector at {sites[layer]}, which has no direction to inject.")


def _fetch(name: str | Path, revision: str | None = None) -> Path:
    if Path(name).is_dir():
        return Path(name)
    with loading("oracle", str(name)):
        files = [*ADAPTER_FILES, CONFIG_FILE, RECORD_FILE]
        return Path(snapshot_download(str(name), revision=revision, allow_patterns=files))


def _commonest(answers: Sequence[str]) -> str:
    return Counter(answers).most_common(1)[0][0]


def _require_same_name(oracle: str | Path, trained_on: str, loaded: str) -> None:
    """Another's checkpoint has no fingerprint, and models of one shape differ only by name."""
    if trained_on and Path(trained_on).name.casefold() not in re.split(r"[/\\]|--", loaded.casefold()):
        raise ParascopeError(
            f"The oracle {oracle} is an adapter for {trained_on}, not for {loaded}. Load that model; if this is it "
            f"under another name, pass base_name={trained_on!r}."
        )
