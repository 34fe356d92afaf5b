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
    """The Frobenius norm of each site's block of a probe's weights, which act on z-scores.

    Args:
        probe: A linear probe whose sites are equally wide: of one kind, or all residual states and sub-layer outputs.

    Returns:
        A row for each site. The norm is `mean`, and `low` to `high` resamples the embedding's dimensions.
    """
    _, outputs, hidden = probe.shape
    kinds = {site.split(".", 2)[-1] for site in probe.sites}
    if hidden or not kinds or not (len(kinds) == 1 or kinds <= set(STREAM)):
        raise ParascopeError("Norms by layer need a linear probe on sites of one width. Fit one with the defaults.")
    weight = probe.network.get_parameter("0.weight").detach().cpu().double()
    squares = einops.reduce(weight.square(), "(site width) output -> site output", "sum", site=len(probe.sites))
    rows = []
    for site, block in zip(probe.sites, squares, strict=True):
        kind = site.split(".", 2)[-1]
        norm = dict(
            zip(("mean", "low", "high"), np.sqrt(outputs * np.array(mean_interval(block.numpy()))), strict=True)
        )
        rows.append({"site": site, "layer": layer_of(site), "kind": _KINDS.get(kind, kind)} | norm)
    return pd.DataFrame(rows)


def plot_norms(norms: pd.DataFrame, ax: plots.Ax = None) -> plots.Figure:
    """Plot the norms by layer.

    Args:
        norms: What `weight_norms` gives.
        ax: Axes to draw on. By default a new figure is made.
    """
    table = norms.assign(panel="The probe's weights on each layer's output")
    even = float(np.sqrt(np.mean(norms["mean"] ** 2))), "if all were weighed alike"
    return plots.curves(table, "layer", "kind", "panel", "layer", "Frobenius norm", level=even, ax=ax)
