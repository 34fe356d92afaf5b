"""Activation patching: which places of a clean run bring its behaviour back in a corrupted one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isfinite
from typing import Literal

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from ..errors import ParascopeError
from ..hooks.hook_points import Layers, Sites, require_layer
from ..hooks.inputs import Inputs
from ..hooks.interventions import Patch
from ..hooks.positions import At, EachToken
from ..scope import Scope
from ..viz import plots

Metric = Callable[[Float[Tensor, "pair vocab"]], Tensor | float]
"""From the logits after each pair's last token to a number, or to a number for each pair."""

_DEFAULT_SITES = {"positions": "hook_resid_pre", "heads": "attn.hook_z"}
_ROWS_A_CALL = 512  # each row has logits over the whole vocabulary


@dataclass(frozen=True, repr=False)
class Patching:
    """What `activation_patching` found.

    Args:
        table: A row for each `site`, with its `layer`, and each `head` or `position`. `metric` is the patched run's,
            and `effect` is the same on a scale where the corrupted run has 0 and the clean run 1.
        clean: The metric of the clean run.
        corrupted: The metric of the corrupted run.
    """

    table: pd.DataFrame
    clean: float
    corrupted: float

    def top(self, count: int = 10) -> pd.DataFrame:
        """The rows with the largest effects, of either sign.

        Args:
            count: How many.
        """
        return self.table.loc[self.table.effect.abs().nlargest(count).index].reset_index(drop=True)

    def plot(self, ax: plots.Ax = None) -> plots.Figure:
        """Plot the effects as a grid of layers by heads or positions.

        Args:
            ax: Axes to draw on, one for each kind of site. By default a new figure is made.
        """
        table, column = self.table.assign(kind=self.table.site.str.replace(r"^blocks\.\d+\.", "", regex=True)), "head"
        if "position" in table:
            table, column = table.assign(position=table.position.astype(str) + " " + table.token.map(repr)), "position"
        return plots.heatmap(table, "layer", column, "effect", "kind", "effect (0: corrupted, 1: clean)", ax=ax)

    def __repr__(self) -> str:
        largest = self.top().drop(columns="layer").round(3).to_string(index=False)
        return f"The metric is {self.clean:.3f} clean and {self.corrupted:.3f} corrupted. Largest effects:\n{largest}"


def logit_difference(scope: Scope, answers: Sequence[tuple[str, str]]) -> Metric:
    """A metric for `activation_patching`: the logit of the right answer minus that of the wrong one.

    Args:
        scope: The model.
        answers: For each pair of prompts, the right and the wrong answer, such as (" Mary", " John"). Each must be
            one token.
    """

    def token_of(answer: str) -> int:
        tokens = scope.codec.encode_after(scope.codec.encode_part("a"), answer)
        if len(tokens) != 1:
            raise ParascopeError(f"{answer!r} is {len(tokens)} tokens. Use an answer of one, with its leading space.")
        return tokens[0]

    if not answers or any(isinstance(pair, str) or len(pair) != 2 for pair in answers):
        raise ParascopeError('Give a list with a right and a wrong answer for each pair, as in [(" Mary", " John")].')
    tokens = torch.tensor([[token_of(answer) for answer in pair] for pair in answers])

    def metric(logits: Float[Tensor, "pair vocab"]) -> Float[Tensor, " pair"]:
        if len(tokens) not in (1, len(logits)):
            raise ParascopeError(f"There are answers for {len(tokens)} pairs, and {len(logits)} pairs. Give one each.")
        right, wrong = logits.gather(1, tokens.expand(len(logits), -1)).T
        return right - wrong

    return metric


def activation_patching(
    scope: Scope,
    clean: Inputs,
    corrupted: Inputs,
    metric: Metric,
    *,
    over: Literal["positions", "heads"] = "positions",
    sites: Sites = None,
    layers: Layers = None,
    at: At = "all",
    progress: bool = True,
) -> Patching:
    """Put one activation at a time from the clean run into the corrupted run, and measure each result.

    To find what breaks a behaviour, and not what restores it, exchange the two.

    Args:
        scope: The model.
        clean: Texts, conversations, Documents or token lists.
        corrupted: A partner for each, with as many tokens.
        metric: Gets the logits after the last token, a row for each pair. If it gives several numbers, their mean
            counts. `logit_difference` makes the usual one.
        over: Patch each position in turn, or each head at all the positions.
        sites: By default "hook_resid_pre" over positions, and "attn.hook_z" over heads.
        layers: Narrows the sites.
        at: The positions to patch, as `capture` finds them in the corrupted inputs.
        progress: Show a bar.
    """
    if over not in _DEFAULT_SITES:
        raise ParascopeError(f"Patching goes over 'positions' or 'heads', not {over!r}.")
    names = scope.sites(sites or _DEFAULT_SITES[over], layers)
    layer_of = {site: require_layer(site) for site in names}
    pairs = _Pairs(scope, clean, corrupted, at, metric)
    columns = pairs.position_columns() if over == "positions" else None
    clean_metric, corrupted_metric = (pairs.measure(tokens)[0] for tokens in (pairs.clean, pairs.corrupted))
    if clean_metric == corrupted_metric or not isfinite(clean_metric - corrupted_metric):
        raise ParascopeError(
            f"The metric is {clean_metric} clean and {corrupted_metric} corrupted. It must be finite, and differ."
        )
    rows = []
    for site, values in tqdm(pairs.clean_values(names).items(), "patching", unit="site", disable=not progress):
        if not columns and values.ndim != 4:
            raise ParascopeError(f"{site} has no head axis. Patch heads at a site such as attn.hook_z.")
        cells = columns or [{"head": head} for head in range(values.shape[2])]
        found = pairs.by_position(site, values) if columns else pairs.by_head(site, values)
        rows += [
            {"site": site, "layer": layer_of[site], **cell, "metric": found.get(number, corrupted_metric)}
            for number, cell in enumerate(cells)
        ]
    table = pd.DataFrame(rows)
    effect = (table.metric - corrupted_metric) / (clean_metric - corrupted_metric)
    return Patching(table.assign(effect=effect), clean_metric, corrupted_metric)


class _Pairs:
    """Before a pair's first differing token both runs are the same, so nothing is captured or patched there.

    The engine then computes those tokens once for all the rows of a call.
    """

    def __init__(self, scope: Scope, clean: Inputs, corrupted: Inputs, at: At, metric: Metric) -> None:
        self._scope, self._metric = scope, metric
        self.clean, self.corrupted = scope.to_tokens(clean), scope.to_tokens(corrupted)
        starts = _first_differences(self.clean, self.corrupted)
        self._asked: list[list[int]] = [[] for _ in starts]
        for row in scope.capture(corrupted, [], at=at).rows:
            self._asked[row.document] += row.positions
        pairs = zip(self._asked, starts, strict=True)
        self._patched = [sorted({place for place in asked if place >= start}) for asked, start in pairs]
        if not any(self._patched):
            raise ParascopeError("Both runs are the same at these positions. Patch at or after a token that differs.")

    def position_columns(self) -> list[dict[str, object]]:
        """Named after the first pair."""
        if len(counts := sorted(set(map(len, self._asked)))) > 1:
            raise ParascopeError(
                f"The pairs have {counts[0]} to {counts[-1]} positions, which make no grid. Use prompts of one "
                f"length, or align their ends with at=slice(-{counts[0] or 1}, None)."
            )
        pieces = self._scope.codec.pieces(self.clean[0])
        return [{"position": place, "token": pieces[place]} for place in self._asked[0]]

    def clean_values(self, sites: Sequence[str]) -> dict[str, Float[Tensor, "pair slot ..."]]:
        acts = self._scope.capture(self.clean, sites, at=EachToken(self._patched), progress=False)
        counts = list(map(len, self._patched))
        return {site: pad_sequence(list(acts[site][:, 0].split(counts)), batch_first=True) for site in sites}

    def by_head(self, site: str, values: Float[Tensor, "pair slot head width"]) -> dict[int, float]:
        found: dict[int, float] = {}
        for heads in self._in_calls(range(values.shape[2])):
            at, head_by_row = EachToken(self._patched * len(heads)), [[head] for head in heads for _ in self.clean]
            patch = Patch(site, at, torch.cat([values] * len(heads)), heads=head_by_row)
            found |= zip(heads, self.measure(self.corrupted * len(heads), patch), strict=True)
        return found

    def by_position(self, site: str, values: Float[Tensor, "pair slot ..."]) -> dict[int, float]:
        """A column in which no pair needs a patch is left out."""
        slots = [{place: slot for slot, place in enumerate(places)} for places in self._patched]
        columns = [list(enumerate(places)) for places in zip(*self._asked, strict=True)]
        needed = [n for n, column in enumerate(columns) if any(place in slots[pair] for pair, place in column)]
        found: dict[int, float] = {}
        for numbers in self._in_calls(needed):
            rows = [row for number in numbers for row in columns[number]]
            at = EachToken([[place] if place in slots[pair] else [] for pair, place in rows])
            patch = Patch(site, at, torch.stack([values[pair, slots[pair].get(place, 0)] for pair, place in rows]))
            found |= zip(numbers, self.measure(self.corrupted * len(numbers), patch), strict=True)
        return found

    def measure(self, rows: Sequence[Sequence[int]], *patches: Patch) -> list[float]:
        """The metric of each run of all the pairs."""
        runs = self._scope.logits(rows, hooks=patches)[:, 0].split(len(self.clean))
        return [float(torch.as_tensor(self._metric(logits)).float().mean()) for logits in runs]

    def _in_calls(self, cells: Sequence[int]) -> list[Sequence[int]]:
        size = max(1, _ROWS_A_CALL // len(self.clean))
        return [cells[start : start + size] for start in range(0, len(cells), size)]


def _first_differences(clean: Sequence[list[int]], corrupted: Sequence[list[int]]) -> list[int]:
    if len(clean) != len(corrupted):
        raise ParascopeError(f"There are {len(clean)} clean inputs and {len(corrupted)} corrupted. Give one for each.")
    starts = []
    for number, (left, right) in enumerate(zip(clean, corrupted, strict=True)):
        if len(left) != len(right):
            raise ParascopeError(
                f"Pair {number} has {len(left)} clean tokens and {len(right)} corrupted, so its positions do not "
                "correspond. Exchange words for others with as many tokens."
            )
        starts.append(next((place for place, token in enumerate(left) if token != right[place]), len(left)))
    return starts
