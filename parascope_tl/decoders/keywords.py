"""The words that a token's next-token distribution favours, compared with the model's typical distributions."""

import re
import tomllib
from dataclasses import dataclass
from importlib.resources import files
from typing import Unpack
from weakref import WeakKeyDictionary

import einops
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from ..errors import require_positive
from ..hooks.activations import Activations
from ..hooks.positions import EachToken
from ..scope import Scope
from .base import BLANK, Decoder, DecodingOptions

# A weaker word than this share of the best is more often noise, such as a neighbour in spelling, than a topic.
_WEAKEST_SHARE = 0.7
_CANDIDATES = 80
_STEM_LETTERS = 5
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class TypicalStates:
    """What a model's states are like on built-in text, for two kinds of token: boundaries, and tokens within a unit.

    Args:
        means: Each kind's mean residual stream.
        finals: The final state of each token that went into those means.
    """

    means: Float[Tensor, "kind site d_model"]
    finals: Float[Tensor, "kind token d_model"]


def measure_typical_states(scope: Scope) -> TypicalStates:
    texts = tomllib.loads(files(__package__).joinpath("typical_text.toml").read_text(encoding="utf-8"))
    ending = "" if scope.has_chat_template else BLANK
    documents = [scope.read(prompt + ending, BLANK.join(reply), thinking=False) for prompt, reply in texts.items()]
    positions = [
        [place for unit in document.paragraphs for place in (unit.boundary, (unit.boundary + unit.end) // 2)]
        for document in documents
    ]
    states = scope.capture(documents, at=EachToken(positions), progress=False).values.float()
    states = einops.rearrange(states, "(token kind) site d_model -> kind token site d_model", kind=2)
    return TypicalStates(states.mean(dim=1), states[:, :, -1].clone())


class _WordSpace:
    """Next-token distributions as directions over the whole words of the vocabulary."""

    def __init__(self, scope: Scope, typical: TypicalStates) -> None:
        self.typical, self.words = typical, _whole_words(scope)
        rows = scope.unembedding.detach()[list(self.words)].float().cpu()
        self._sizes = (rows - rows.mean(dim=0)).norm(dim=-1).clamp(min=1e-12)
        directions = torch.stack([self.directions(scope, finals) for finals in typical.finals])
        self._centres = directions.mean(dim=1)
        self._spreads = directions - self._centres[:, None]

    def directions(self, scope: Scope, finals: Float[Tensor, "row d_model"]) -> Float[Tensor, "row word"]:
        """A word's logit is divided by the length of its unembedding row, which makes it a cosine."""
        logits = scope.unembed(finals)[:, list(self.words)].float().cpu()
        return normalize((logits - logits.mean(dim=-1, keepdim=True)) / self._sizes)

    def kinds(self, directions: Float[Tensor, "row word"]) -> Int[Tensor, " row"]:
        return (directions @ normalize(self._centres).T).argmax(dim=-1)

    def unusual_part(self, directions: Float[Tensor, "row word"], kind: int) -> Float[Tensor, "row word"]:
        """What a ridge regression on the typical directions leaves. That takes out openings such as "Finally"."""
        spread, centred = self._spreads[kind], directions - self._centres[kind]
        gram = spread @ spread.T
        gram += (gram.diag().mean() + 1e-12) * torch.eye(len(gram))
        return centred - torch.linalg.solve(gram, spread @ centred.T).T @ spread


def _whole_words(scope: Scope) -> dict[int, str]:
    """Tokens that are a space and at least four letters, with no capital after the first."""
    anchor = scope.codec.encode_part("a")
    tokens = range(min(len(scope.tokenizer), len(scope.unembedding)))
    matches = {token: re.fullmatch(r"a ([^\W\d_]{4,})", scope.codec.decode([*anchor, token])) for token in tokens}
    return {token: match[1] for token, match in matches.items() if match and match[1][1:] == match[1][1:].lower()}


_SPACES: WeakKeyDictionary[Scope, tuple[object, _WordSpace]] = WeakKeyDictionary()


def _word_space(scope: Scope) -> _WordSpace:
    """Made once for a Scope, and again whenever its weights, hooks, template or boundary rule have changed."""
    key = scope.cache_key
    if scope not in _SPACES or _SPACES[scope][0] != key:
        _SPACES[scope] = key, _WordSpace(scope, measure_typical_states(scope))
    return _SPACES[scope][1]


class Keywords(Decoder):
    """The words that stand out in a token's next-token distribution. It needs no training and writes no text.

    The first one for a model runs it over about 900 tokens of built-in text, to learn what does not stand out.

    Args:
        scope: The model that the activations came from.
        count: The most words for a row.
        typical: States to compare with, in place of those on the built-in text.
    """

    name = "keywords"

    def __init__(self, scope: Scope, count: int = 6, typical: TypicalStates | None = None) -> None:
        require_positive(count=count)
        self.scope, self.count, self.sites = scope, count, scope.sites(layers=-1)
        self._space = _WordSpace(scope, typical) if typical else _word_space(scope)
        self.typical = self._space.typical

    def words(self, acts: Activations) -> list[list[str]]:
        """Each row's keywords, strongest first.

        Args:
            acts: One position a row, at any token, with the final residual state.
        """
        return self.read(acts)[0]

    def read(self, acts: Activations) -> tuple[list[list[str]], list[int]]:
        """Each row's keywords, and which kind of `typical` token its distribution is nearest to.

        Args:
            acts: As in `words`.
        """
        self.require_readable(acts)
        acts.model.require(self.scope.identity, "The capture")
        vocabulary, words, kinds = list(self._space.words.values()), [], []
        for finals in acts[self.sites[0]][:, 0].split(_ROWS_AT_ONCE):
            directions = self._space.directions(self.scope, finals)
            nearest = self._space.kinds(directions)
            scores = torch.empty_like(directions)
            for kind in nearest.unique().tolist():
                scores[nearest == kind] = self._space.unusual_part(directions[nearest == kind], kind)
            words += [_strongest(row, vocabulary, self.count) for row in scores]
            kinds += nearest.tolist()
        return words, kinds

    def guess(self, acts: Activations, **settings: Unpack[DecodingOptions]) -> list[list[str]]:
        return [[", ".join(words)] * settings.get("samples", 1) for words in self.words(acts)]


def _strongest(scores: Float[Tensor, " word"], vocabulary: list[str], count: int) -> list[str]:
    """The best words, leaving out other forms of one that is already taken."""
    best, chosen = scores.topk(min(len(scores), max(_CANDIDATES, count))), dict[str, str]()
    for place in best.indices[best.values >= _WEAKEST_SHARE * best.values[:1]].tolist():
        stem = vocabulary[place][:_STEM_LETTERS].lower()
        if not any(stem.startswith(taken) or taken.startswith(stem) for taken in chosen):
            chosen[stem] = vocabulary[place]
    return list(chosen.values())[:count]
