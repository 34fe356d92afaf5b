"""Checks, on a few tokens, that a model is wired the way its hook names say."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..errors import ParascopeError
from ..hooks.hook_points import STREAM, SUBLAYER_OUTPUTS, HookPoints
from . import masks
from .backends import Bridge, ModelClass, call_transformers
from .unbridged import Twin

_PROBE = [[5, 6, 7]]


def faithful_twin(backend: ModelClass, points: HookPoints) -> Twin | None:
    """A twin that gives the same stream and logits as the model, if it can have one."""
    if not isinstance(backend, Bridge) or backend.is_plain or backend.model.compatibility_mode:
        return None
    if backend.is_split() or getattr(backend.root, "is_quantized", False):
        return None
    twin = Twin(backend.model)
    if not twin.shares_every_weight:
        return None
    sites = [site for site in _stream_sites(points) if twin.reaches(points[site])]
    expected = _trace(backend, backend.forward, points, sites)
    with twin.relaying(points[site] for site in sites):
        found = _trace(backend, twin.forward, points, sites)
    return twin if all(name in found and _close(found[name], expected[name]) for name in expected) else None


def takes_own_masks(backend: ModelClass, plain: Any) -> bool:
    """Whether the plain model follows a mask and positions of ours: a tree's branch must equal its own run."""
    if not masks.can_take_own_masks(plain):
        return False
    tokens, positions = torch.tensor([[[5, 6, 7, 8]], [[0, 1, 2, 1]]], device=next(plain.parameters()).device)
    branch = tokens[:, ::3]
    with _hooks_suspended(backend), torch.no_grad():
        expected = call_transformers(plain, branch, torch.ones_like(branch, dtype=torch.bool), None, 1)
        try:
            return _close(masks.tree_logits(plain, tokens, positions)[:, -1:], expected)
        except (RuntimeError, TypeError, ValueError, AttributeError):  # it cannot take a mask in that form
            return False


def require_additive_sublayers(backend: ModelClass, points: HookPoints) -> None:
    sites = [site for site in _stream_sites(points) if not site.endswith("hook_resid_mid")]
    trace = _trace(backend, backend.forward, points, sites, halve=SUBLAYER_OUTPUTS)
    for layer in range(points.n_layers):
        terms = [trace.get(f"blocks.{layer}.{kind}", 0) for kind in ("hook_resid_pre", *SUBLAYER_OUTPUTS)]
        largest = max(float(torch.as_tensor(term).float().norm()) for term in terms)
        if not _close(sum(terms), trace[f"blocks.{layer}.hook_resid_post"], largest):  # type: ignore[arg-type]
            raise ParascopeError(
                f"In layer {layer} of {backend.model.cfg.model_name}, hook_attn_out and hook_mlp_out do not "
                "add up to the change in the residual stream, so they cannot be read or patched as sub-layer "
                "outputs. Use the residual states (hook_resid_post) with this model."
            )


def _stream_sites(points: HookPoints) -> list[str]:
    return [name for name in points.by_name if name.rpartition(".")[2] in STREAM]


def _trace(
    backend: ModelClass,
    forward: Callable[..., Tensor],
    points: HookPoints,
    sites: Sequence[str],
    halve: tuple[str, ...] = (),
) -> dict[str, Tensor]:
    """The logits and the sites' tensors. Sites that end in `halve` are written to, which tests writes."""
    trace: dict[str, Tensor] = {}

    def record(site: str, point: Any, inputs: Any, output: Tensor) -> Tensor:
        output = output / 2 if site.endswith(halve) else output
        trace[site] = output.clone()
        return output

    tokens = torch.tensor(_PROBE, device=next(backend.root.parameters()).device)
    with _hooks_suspended(backend), torch.no_grad(), ExitStack() as stack:
        for site in sites:
            stack.enter_context(points[site].register_forward_hook(partial(record, site)))
        trace["logits"] = forward(tokens, torch.ones_like(tokens, dtype=torch.bool), None, 1)
    return trace


@contextmanager
def _hooks_suspended(backend: ModelClass) -> Iterator[None]:
    """The user's hooks neither see the probe nor change it."""
    modules = {*backend.model.modules(), *backend.root.modules()}
    tables = [table for module in modules for table in (module._forward_hooks, module._forward_pre_hooks)]
    saved = [(table, table.copy()) for table in tables if table]
    try:
        for table, _ in saved:
            table.clear()
        yield
    finally:
        for table, hooks in saved:
            table.update(hooks)


def _close(found: Tensor, expected: Tensor, scale: float = 0.0) -> bool:
    tolerance = 1e-3 if expected.dtype == torch.float32 else 0.1
    scale = max(scale, float(expected.float().norm()))
    return found.shape == expected.shape and float((found - expected).float().norm()) <= tolerance * scale
