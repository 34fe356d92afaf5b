"""Which layers a linear probe weighs."""

import einops
import numpy as np
import pandas as pd

from ..errors import ParascopeError
from ..hooks.hook_points import STREAM, layer_of
from ..probes.probe import Probe
from ..scoring.statistics import mean_interval
from ..viz import plots

_KINDS = {"hook_attn_out": "attention", "hook_mlp_out": "MLP", "hook_resid_post": "residual stream"}


def weight_norms(probe: Probe) -> pd.DataFrame:
    """The Frobenius norm of each site's block of weights, which act on z-scores.

    The interval resamples the embedding's dimensions. The sites must be equally wide: of one kind, or all in the
    residual stream and the sub-layer outputs.
    """
    _, outputs, hidden = probe.shape
    kinds = {site.split(".", 2)[-1] for site in probe.sites}
    if hidden or not kinds or not (len(kinds) == 1 or kinds <= set(STREAM)):
        raise ParascopeError("Norms by layer need a linear probe on sites of one width. Fit one with the defaults.")
    weight = probe.network.get_parameter("0.weight").detach().cpu().double()
    squares = einops.reduce(weight.square(), "(site width) output -> site output", "sum", site=len(probe.sites))
    rows = []
    for site, own in zip(probe.sites, squares, strict=True):
        kind = site.split(".", 2)[-1]
        norm = dict(zip(("mean", "low", "high"), np.sqrt(outputs * np.array(mean_interval(own.numpy()))), strict=True))
        rows.append({"site": site, "layer": layer_of(site), "kind": _KINDS.get(kind, kind)} | norm)
    return pd.DataFrame(rows)


def plot_norms(norms: pd.DataFrame) -> plots.Figure:
    table = norms.assign(panel="The probe's weights on each layer's output")
    figure = plots.curves(table, "layer", "kind", "panel", "layer", "Frobenius norm")
    even = float(np.sqrt(np.mean(norms["mean"] ** 2)))
    figure.axes[0].axhline(even, color="grey", linestyle="--", linewidth=1)
    figure.axes[0].annotate(
        "if all were weighed alike", (norms.layer.min(), even), fontsize=8, color="grey", va="bottom"
    )
    return figure
