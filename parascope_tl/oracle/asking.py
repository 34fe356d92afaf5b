"""`Oracle`: questions in plain language about a model's activations."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import einops
import pandas as pd
import torch
from huggingface_hub import snapshot_download
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from ..errors import ParascopeError, loading
from ..hardware import bar_options
from ..hooks.activations import Activations
from ..hooks.identity import require_sites
from ..hooks.interventions import Hook
from ..scope import Scope
from .adapter import ADAPTER_FILES, Adapter
from .config import CONFIG_FILE, LAYOUT, RECORD_FILE, OracleConfig, sites_of
from .injection import Prompter, Query
from .tasks import YES_NO

_ANSWER_TOKENS = 32


class Oracle:
    """An adapter that answers about `layers` of `target`. The adapter is never on the target."""

    def __init__(
        self, adapter: Adapter, config: OracleConfig, target: Scope, layers: Sequence[int] | None = None
    ) -> None:
        self.adapter, self.config, self.target = adapter, config, target
        own, theirs = ((cfg.n_layers, cfg.d_model) for cfg in (adapter.scope.model.cfg, target.model.cfg))
        if own != theirs:
            raise ParascopeError(
                f"The target has (layers, width) {theirs} and the oracle's model {own}. Use a fine-tune of that model."
            )
        self.layers = config.choose(layers, target.n_layers)
        self.prompter = Prompter(adapter.scope.codec, config)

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
        """From a folder or hub name, onto the base model in `scope`. `target` is a fine-tune of it to read instead.

        `base_name` says which hub model `scope` holds, if it was loaded from a folder with another name.
        """
        folder = _fetch(name, revision)
        config = OracleConfig.load(folder, layers)
        if config.model:
            config.model.require(scope.identity, f"The oracle {name}")
        else:
            _require_same_name(name, config.model_name or Adapter.base_name(folder), base_name or scope.identity.name)
        config.choose(layers, scope.n_layers)
        return cls(Adapter.load(scope, folder), config, target or scope, layers)

    def save(self, folder: str | Path) -> None:
        """A standard PEFT adapter with ao_config.json."""
        self.adapter.save(folder, LAYOUT)
        self.config.save(Path(folder))

    @property
    def sites(self) -> list[str]:
        return sites_of(self.layers)

    def ask(self, acts: Activations, question: str, **settings: Any) -> list[str]:
        """An answer for each row. `settings` are those of `Scope.generate`; by default it is greedy."""
        if settings.get("samples", 1) != 1:
            raise ParascopeError("ask gives one answer a row. For several samples, use ask_all or confidence.")
        return list(self.ask_all(acts, [question], **settings).answer)

    def ask_all(self, acts: Activations, questions: Sequence[str], **settings: Any) -> pd.DataFrame:
        """`row`, `question`, `sample` and `answer`. A row's slots are computed once for all its questions."""
        queries = self._queries(acts, questions)
        hooks = [self.prompter.injection(queries), *settings.pop("hooks", ())]
        settings = {"temperature": 0.0, "max_tokens": _ANSWER_TOKENS} | settings
        replies = self.adapter.scope.generate(self.prompter.prompts(queries), hooks=hooks, **settings)
        table = pd.DataFrame(
            [(own.source, own.question, n) for own in queries for n in range(len(replies) // len(queries))],
            columns=["row", "question", "sample"],
        )
        return table.assign(answer=[reply.text.strip() for reply in replies])

    def probabilities(
        self, acts: Activations, questions: str | Sequence[str], candidates: Sequence[str]
    ) -> pd.DataFrame:
        """For each row and question, each candidate's share of the probability that the candidates have together."""
        queries = self._queries(acts, questions)
        index = pd.MultiIndex.from_tuples([(own.source, own.question) for own in queries], names=["row", "question"])
        return pd.DataFrame(self.score(queries, candidates).numpy(), index, list(candidates))

    def p_yes(self, acts: Activations, questions: str | Sequence[str]) -> Float[Tensor, "row *question"]:
        """The probability of Yes against No: one for each row, or for each row and question of a list."""
        queries = self._queries(acts, questions, self.config.yes_no_instruction)
        yes = einops.rearrange(self.score(queries, YES_NO)[:, 0], "(row question) -> row question", row=len(acts))
        return yes[:, 0] if isinstance(questions, str) else yes

    def confidence(
        self, acts: Activations, paraphrases: str | Sequence[str], samples: int = 8, **settings: Any
    ) -> pd.DataFrame:
        """Each row's commonest sampled `answer`, and the share of samples and of paraphrases that give it."""
        table = self.ask_all(acts, paraphrases, samples=samples, **{"temperature": 1.0} | settings)
        table["plain"] = table.answer.map(lambda text: " ".join(re.findall(r"\w+", text.casefold())))
        rows = []
        for _, own in table.groupby("row"):
            best = _commonest(own.plain)
            rows.append(
                {
                    "answer": own.answer[own.plain == best].iloc[0],
                    "among_samples": (own.plain == best).mean(),
                    "among_paraphrases": (own.groupby("question").plain.agg(_commonest) == best).mean(),
                }
            )
        return pd.DataFrame(rows).rename_axis("row")

    def score(self, queries: Sequence[Query], candidates: Sequence[str]) -> Float[Tensor, "query candidate"]:
        return candidate_probabilities(
            self.adapter.scope,
            self.prompter.prompts(queries),
            candidates,
            lambda rows: [self.prompter.injection([queries[row] for row in rows])],
        )

    def _queries(self, acts: Activations, questions: str | Sequence[str], instruction: str = "") -> list[Query]:
        questions = [questions] if isinstance(questions, str) else list(questions)
        if not len(acts) or not questions or not all(isinstance(own, str) and own.strip() for own in questions):
            raise ParascopeError("The oracle needs at least one row of activations, and questions that are not blank.")
        if not acts.model.matches(self.adapter.scope.identity):
            try:
                acts.model.require(self.target.identity, "The capture")
            except ParascopeError as error:
                raise ParascopeError(f"{error} For a fine-tuned model, pass target= to Oracle.load.") from None
        require_sites(self.sites, acts.sites, "The oracle", "the capture")
        vectors = einops.rearrange([acts[site] for site in self.sites], "layer row at d -> row layer at d")
        for row, layer, _ in (~vectors.isfinite().all(dim=-1) | ~vectors.any(dim=-1)).nonzero().tolist():
            raise ParascopeError(
                f"Row {row} has a zero or NaN vector at {self.sites[layer]}, which has no direction to inject."
            )
        return [
            Query(own, self.layers, instruction + question.removeprefix(instruction), row)
            for row, own in enumerate(vectors)
            for question in questions
        ]

    def __repr__(self) -> str:
        return f"Oracle(layers {list(self.layers)} of {self.target.model.cfg.model_name})"


def base_model_of(oracle: str | Path) -> str:
    """The name that an oracle's adapter records."""
    if not (name := Adapter.base_name(_fetch(oracle))):
        raise ParascopeError(f"The oracle {oracle} does not name its base model. Give that with --model.")
    return name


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


_CHUNK = 4096


def end_of_turn(scope: Scope) -> int:
    """The token with which the chat template closes the assistant's answer."""
    eos = scope.eos_tokens
    return next((token for token in scope.codec.turn_ending("assistant") if token in eos), scope.tokenizer.eos_token_id)


def candidate_probabilities(
    scope: Scope,
    prompts: Sequence[list[int]],
    candidates: Sequence[str],
    hooks: Callable[[list[int]], Sequence[Hook]] = lambda rows: (),
) -> Float[Tensor, "prompt candidate"]:
    """Normalised over the candidates. `hooks` gives the edits for the prompts with these indices."""
    answers = _answers(scope, candidates)
    owner = torch.arange(len(answers)).repeat_interleave(torch.tensor(list(map(len, answers))))
    totals, step = [], max(1, _CHUNK // len(answers))
    for start in tqdm(range(0, len(prompts), step), desc="scoring answers", **bar_options(True)):
        chunk = range(start, min(start + step, len(prompts)))
        rows = [row for row in chunk for _ in answers]
        found = scope.log_probs([prompts[row] for row in rows], answers * len(chunk), hooks=hooks(rows))
        by_prompt = einops.rearrange(found.cpu(), "(prompt token) -> prompt token", prompt=len(chunk))
        totals.append(torch.zeros(len(chunk), len(answers)).index_add_(1, owner, by_prompt))
    if torch.cat(totals).isnan().any():
        raise ParascopeError("The model's logits hold NaN. If it is in float16, load it in bfloat16 or float32.")
    return torch.cat(totals).softmax(dim=1)


def _answers(scope: Scope, candidates: Sequence[str]) -> list[list[int]]:
    if isinstance(candidates, str) or not all(candidates) or len(set(candidates)) < max(2, len(candidates)):
        raise ParascopeError(f"Give a list of two or more different candidate answers, not {candidates!r:.80}.")
    answers = [scope.codec.encode_literal(text) for text in candidates]
    # One that only starts another counts only if the answer ends there.
    starts_another = [any(other != own == other[: len(own)] for other in answers) for own in answers]
    return [own + [end_of_turn(scope)] * ends for own, ends in zip(answers, starts_another, strict=True)]
