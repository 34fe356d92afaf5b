"""The one LoRA trainer: teach an adapter to give answers to prompts that carry injected vectors."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from accelerate import Accelerator
from jaxtyping import Float
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..errors import ParascopeError, require_positive
from ..files.cache import digest
from ..files.folders import require_same_settings
from ..files.formats import Format
from ..lens.hooks import Hook
from ..lens.positions import left_pad
from .adapter import Adapter

FORMAT = Format("checkpoint", 1)

# Examples are sorted by length within pools of this many batches, which saves padding and keeps batches random.
_POOL = 32


@dataclass(frozen=True)
class Example:
    prompt: list[int]
    answer: list[int]
    """The tokens that the loss is on."""

    def __len__(self) -> int:
        return len(self.prompt) + len(self.answer)


@dataclass(frozen=True)
class Training:
    """AdamW with clipped gradients. The rate rises over the `warm_up` share of the steps, then falls to zero."""

    epochs: int = 1
    batch_size: int = 16
    rate: float = 1e-5
    warm_up: float = 0.1
    clip: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        require_positive(epochs=self.epochs, batch_size=self.batch_size)


Injections = Callable[[list[int]], Sequence[Hook]]
"""Gives the hooks for a batch, from the indices of its examples."""


def train(
    adapter: Adapter,
    examples: Sequence[Example],
    injections: Injections,
    training: Training,
    also: nn.Module | None = None,
    checkpoint: Path | None = None,
    checkpoint_every: int = 50,
) -> list[float]:
    """Train the adapter, and `also` if the injected values come from it. Gives each step's loss.

    A run resumes from `checkpoint` to exactly the weights that it would have reached.
    """
    if not examples or not all(example.prompt and example.answer for example in examples):
        raise ParascopeError("Training needs at least one example, and each needs a prompt and an answer.")
    trained = nn.ModuleDict({"adapter": adapter.peft, **({"also": also} if also else {})})
    parameters = {name: weight for name, weight in trained.named_parameters() if weight.requires_grad}
    optimiser = torch.optim.AdamW(parameters.values(), training.rate, fused=True)
    accelerator, batches = Accelerator(device_placement=False), _batches(examples, training)
    job = asdict(training) | {"examples": digest([vars(own) for own in examples]), "model": str(adapter.scope.identity)}
    losses = _restore(checkpoint, job, parameters, optimiser) if checkpoint and checkpoint.exists() else []
    steps = tqdm(range(len(losses), len(batches)), desc="training", unit="step", smoothing=0)
    with _training_mode(trained):
        for step in steps:
            torch.manual_seed(random.Random(f"{training.seed} {step}").getrandbits(63))  # for dropout
            optimiser.param_groups[0]["lr"] = training.rate * _rate_factor(step, len(batches), training.warm_up)
            loss = answer_loss(adapter, [examples[index] for index in batches[step]], injections(batches[step]))
            if not loss.isfinite():
                raise ParascopeError(f"The loss is {loss.item()} at step {step}. Lower the learning rate.")
            accelerator.backward(loss)
            accelerator.clip_grad_norm_(parameters.values(), training.clip)
            optimiser.step()
            optimiser.zero_grad()
            losses.append(loss.item())
            steps.set_postfix(loss=sum(losses[-20:]) / len(losses[-20:]), refresh=False)
            if checkpoint and len(losses) % checkpoint_every == 0:
                _save(checkpoint, job, parameters, optimiser, losses)
    return losses


def answer_loss(adapter: Adapter, batch: Sequence[Example], hooks: Sequence[Hook]) -> Float[Tensor, ""]:
    """Mean cross-entropy of the answers' tokens. Logits are computed for those alone."""
    runner = adapter.scope.runner
    tokens, mask = (part.to(runner.device) for part in left_pad([own.prompt + own.answer[:-1] for own in batch]))
    answers = torch.tensor([len(own.answer) for own in batch])
    labelled = (torch.arange(tokens.shape[1]) >= (tokens.shape[1] - answers).unsqueeze(1)).to(runner.device)
    unembedding = runner.backend.root.get_output_embeddings()
    with adapter.scope.hooks(*hooks), unembedding.register_forward_pre_hook(lambda _, args: args[0][labelled]):
        logits = runner.backend.forward(tokens, mask, None, 0)
    labels = torch.tensor([token for own in batch for token in own.answer], device=logits.device)
    return nn.functional.cross_entropy(logits.float(), labels)


@contextmanager
def _training_mode(model: nn.Module) -> Iterator[None]:
    with torch.random.fork_rng(), torch.enable_grad():
        try:
            model.train()
            yield
        finally:
            model.eval()


def _batches(examples: Sequence[Example], training: Training) -> list[list[int]]:
    rng, size, batches = random.Random(training.seed), training.batch_size, []
    for _ in range(training.epochs):
        order, epoch = rng.sample(range(len(examples)), len(examples)), []
        for start in range(0, len(order), size * _POOL):
            pool = sorted(order[start : start + size * _POOL], key=lambda index: len(examples[index]))
            epoch += [pool[first : first + size] for first in range(0, len(pool), size)]
        batches += rng.sample(epoch, len(epoch))
    return batches


def _rate_factor(step: int, steps: int, warm_up: float) -> float:
    rising = max(1, round(warm_up * steps))
    return (step + 1) / rising if step < rising else (steps - step) / (steps - rising + 1)


def _save(
    path: Path, job: dict, parameters: dict[str, nn.Parameter], optimiser: torch.optim.Optimizer, losses: list[float]
) -> None:
    moments = {
        f"{name}:{key}": own for name, weight in parameters.items() for key, own in optimiser.state[weight].items()
    }
    FORMAT.save(path, {**parameters, **moments}, {"job": job, "losses": losses})


def _restore(
    path: Path, job: dict, parameters: dict[str, nn.Parameter], optimiser: torch.optim.Optimizer
) -> list[float]:
    tensors, manifest = FORMAT.load(path)
    require_same_settings(path.parent, manifest["job"], job)
    for key, tensor in tensors.items():
        name, _, moment = key.partition(":")
        if moment:
            optimiser.state[parameters[name]][moment] = tensor.to(parameters[name].device, copy=True)
        else:
            parameters[name].data.copy_(tensor)
    return manifest["losses"]
