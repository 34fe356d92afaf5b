"""The one LoRA trainer: teach an adapter to give answers to prompts that carry injected vectors."""

import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import einops
import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from tqdm.auto import tqdm
from transformers import get_linear_schedule_with_warmup

from .. import processes
from ..errors import ParascopeError, require_positive
from ..files.formats import Format
from ..files.hashing import digest
from ..hardware import is_out_of_memory
from ..hooks.interventions import Hook
from .adapter import Adapter
from .jobs import require_same_job

FORMAT = Format("checkpoint", 2)

# Examples are sorted by length within pools of this many batches, which saves padding and keeps batches random.
_POOL = 32
_LATEST_STEPS = 30


@dataclass(frozen=True)
class Example:
    """The ids of a prompt, and of the answer that the loss is on."""

    prompt: list[int]
    answer: list[int]

    def __len__(self) -> int:
        return len(self.prompt) + len(self.answer)


@dataclass(frozen=True)
class Training:
    """How an adapter is trained: AdamW with clipped gradients, and a linear schedule with warm-up.

    Args:
        epochs: Passes over the examples.
        batch_size: Examples in a step, over all processes. None leaves it at the default of what is trained.
        rate: The peak learning rate. None leaves it at the default of what is trained.
        warm_up: The share of the steps over which the learning rate rises. It then falls to zero.
        clip: The largest norm of the gradient.
        seed: Fixes the adapter's first weights, the batches and dropout.
    """

    epochs: int = 1
    batch_size: int | None = None
    rate: float | None = None
    warm_up: float = 0.1
    clip: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        require_positive(epochs=self.epochs, batch_size=self.batch_size)
        if self.rate is not None and not self.rate > 0:
            raise ParascopeError(f"The learning rate must be above 0, not {self.rate}.")
        if not (0 <= self.warm_up <= 1 and self.clip > 0):
            raise ParascopeError(f"warm_up must be from 0 to 1 and clip above 0, not {self.warm_up} and {self.clip}.")

    def with_defaults(self, *, batch_size: int = 16, rate: float = 5e-4) -> Self:
        """A copy in which the settings that were left open have these values.

        Args:
            batch_size: The default batch size.
            rate: The default learning rate.
        """
        return replace(self, batch_size=self.batch_size or batch_size, rate=self.rate or rate)


Injections = Callable[[list[int]], Sequence[Hook]]
"""Gives the hooks for a batch, from the indices of its examples."""


def train(
    adapter: Adapter,
    examples: Sequence[Example],
    injections: Injections,
    training: Training,
    projection: nn.Module | None = None,
    checkpoint: Path | None = None,
    checkpoint_every: int = 50,
    *,
    batches: Sequence[list[int]] | None = None,
    before: Callable[[list[int]], None] = lambda batch: None,
    beta2: float = 0.999,
) -> dict[str, Any]:
    """Train the adapter, and a `projection` that makes the injected values. Gives `seconds` and each step's `losses`.

    A run resumes from `checkpoint` to exactly the weights that it would have reached. `before` sees each batch first.
    Several processes each take a share of every batch.
    """
    if not examples or not all(example.prompt and example.answer for example in examples):
        raise ParascopeError("Training needs at least one example, and each needs a prompt and an answer.")
    if (longest := max(map(len, examples))) > (context := adapter.scope.model.cfg.n_ctx):
        raise ParascopeError(f"An example has {longest} tokens, but the model's context holds {context}. Shorten it.")
    start, training = time.perf_counter(), training.with_defaults()
    assert training.rate
    trained = nn.ModuleDict({"adapter": adapter.peft, **({"also": projection} if projection else {})})
    parameters = {name: weight for name, weight in trained.named_parameters() if weight.requires_grad}
    optimiser = torch.optim.AdamW(parameters.values(), training.rate, (0.9, beta2), fused=True)
    batches = batches or _batches(examples, training)
    job = asdict(training) | {
        "examples": digest([vars(example) for example in examples]),
        "model": asdict(adapter.scope.identity),
    }
    losses = _restore(checkpoint, job, parameters, optimiser) if checkpoint and checkpoint.exists() else []
    scheduler = _scheduler(optimiser, training.warm_up, len(batches), len(losses))
    steps = tqdm(range(len(losses), len(batches)), desc="training", unit="step", smoothing=0)
    with _training_mode(trained):
        for step in steps:
            before(batch := batches[step])
            torch.manual_seed(random.Random(f"{training.seed} {step}").getrandbits(63) + processes.rank())  # dropout
            loss = torch.zeros(())
            if share := list(processes.share(batch)):
                loss = answer_loss(adapter, [examples[index] for index in share], injections(share))
                loss = loss * (_answer_tokens(examples, share) / _answer_tokens(examples, batch))
                loss.backward()
            losses.append(_pool_gradients(list(parameters.values()), loss.detach()))
            if not math.isfinite(losses[-1]):
                raise ParascopeError(f"The loss is {losses[-1]} at step {step}. Lower the learning rate.")
            nn.utils.clip_grad_norm_(parameters.values(), training.clip, foreach=True)
            optimiser.step()
            scheduler.step()
            optimiser.zero_grad()
            steps.set_postfix(loss=final_loss({"losses": losses}), refresh=False)
            if checkpoint and len(losses) % checkpoint_every == 0 and processes.rank() == 0:
                _save(checkpoint, job, parameters, optimiser, losses)
    return {"seconds": processes.mean(time.perf_counter() - start), "losses": losses}


def final_loss(record: Mapping[str, Any]) -> float:
    return statistics.fmean(record["losses"][-_LATEST_STEPS:])


def answer_loss(adapter: Adapter, batch: Sequence[Example], hooks: Sequence[Hook]) -> Float[Tensor, ""]:
    """Mean cross-entropy of the answers' tokens. Logits are computed for those alone."""
    prompts, answers = [example.prompt for example in batch], [example.answer for example in batch]
    return -adapter.scope.log_probs(prompts, answers, hooks=hooks, gradients=True).mean()


def _answer_tokens(examples: Sequence[Example], batch: Sequence[int]) -> int:
    return sum(len(examples[index].answer) for index in batch)


def _pool_gradients(parameters: Sequence[nn.Parameter], loss: Float[Tensor, ""]) -> float:
    """Sum the processes' gradients, and give the whole batch's loss."""
    if processes.count() > 1:
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in parameters]
        packed, shapes = einops.pack(gradients, "*")
        for weight, gradient in zip(parameters, einops.unpack(processes.total(packed), shapes, "*"), strict=True):
            weight.grad = gradient
    return processes.total(loss).item()


@contextmanager
def _training_mode(model: nn.Module) -> Iterator[None]:
    with torch.random.fork_rng(), torch.enable_grad():
        try:
            model.train()
            yield
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise ParascopeError("Out of memory in training. Lower batch_size, or shorten the texts.") from None
        finally:
            model.eval()


def batches_by_length(
    examples: Sequence[Example], groups: Sequence[Sequence[int]], size: int, rng: random.Random
) -> list[list[int]]:
    """One pass over these groups of examples. A group is never cut, so a batch may pass `size` by part of one."""
    order, batches = rng.sample(groups, len(groups)), list[list[int]]()
    for start in range(0, len(order), size * _POOL):
        for group in sorted(order[start : start + size * _POOL], key=lambda group: len(examples[group[0]])):
            if not batches or len(batches[-1]) >= size:
                batches.append([])
            batches[-1] += group
    return rng.sample(batches, len(batches))


def _batches(examples: Sequence[Example], training: Training) -> list[list[int]]:
    assert training.batch_size
    rng, alone = random.Random(training.seed), [[index] for index in range(len(examples))]
    passes = (batches_by_length(examples, alone, training.batch_size, rng) for _ in range(training.epochs))
    return [batch for epoch in passes for batch in epoch]


def _scheduler(optimiser: torch.optim.Optimizer, warm_up: float, steps: int, done: int) -> LRScheduler:
    """It counts from 1, so that neither the first step nor the last has a learning rate of zero."""
    optimiser.param_groups[0]["initial_lr"] = optimiser.defaults["lr"]
    return get_linear_schedule_with_warmup(optimiser, max(1, round(warm_up * steps)), steps + 1, last_epoch=done)


def _save(
    path: Path, job: dict, parameters: dict[str, nn.Parameter], optimiser: torch.optim.Optimizer, losses: list[float]
) -> None:
    moments = {
        f"{name}:{key}": moment
        for name, weight in parameters.items()
        for key, moment in optimiser.state[weight].items()
    }
    FORMAT.save(path, {**parameters, **moments}, {"job": job, "losses": losses})


def _restore(
    path: Path, job: dict, parameters: dict[str, nn.Parameter], optimiser: torch.optim.Optimizer
) -> list[float]:
    tensors, manifest = FORMAT.load(path)
    require_same_job(path.parent, manifest["job"], job)
    for key, tensor in tensors.items():
        name, _, moment = key.partition(":")
        if moment:
            optimiser.state[parameters[name]][moment] = tensor.to(parameters[name].device, copy=True)
        else:
            parameters[name].data.copy_(tensor)
    return manifest["losses"]
