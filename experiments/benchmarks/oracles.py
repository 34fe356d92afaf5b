"""Training and questioning an oracle, against plain transformers and PEFT used as the oracle authors' code does:
the target is run for every question, batches are padded in the order given, and every position gets logits."""

import copy
import random
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import peft
import torch
from harness import OURS, Bench, Job, main
from torch import Tensor

from parascope_tl.hooks.positions import left_pad
from parascope_tl.oracle.answers import end_of_turn
from parascope_tl.oracle.asking import Oracle
from parascope_tl.oracle.eval_sets import EvalSet
from parascope_tl.oracle.evaluation import oracle_answers
from parascope_tl.oracle.questions import Drill, Question, TargetVectors, training_questions
from parascope_tl.oracle.sources import load_tasks
from parascope_tl.oracle.tasks import YES_NO
from parascope_tl.oracle.training import Lora, train_oracle

_BATCH, _LAYERS, _WINDOW = 16, 3, 8


class _Enough(Exception):
    pass


class PlainOracle:
    def __init__(self, bench: Bench, like: Oracle) -> None:
        self.model = copy.deepcopy(bench.plain)
        self.blocks = self.model.model.layers
        self.like, self.device, self.ending = like, bench.device, end_of_turn(bench.scope)

    def train(self, questions: Sequence[Question]) -> None:
        """From a new adapter to a saved one, as ours does."""
        lora, base = Lora(), self.model.unload() if isinstance(self.model, peft.PeftModel) else self.model
        options = {"r": lora.rank, "lora_alpha": 2 * lora.rank, "lora_dropout": lora.dropout}
        self.model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", **options))
        weights = [weight for weight in self.model.train().parameters() if weight.requires_grad]
        optimiser, shuffled = torch.optim.AdamW(weights, 1e-5), random.Random(0).sample(questions, len(questions))
        for start in range(0, len(shuffled), _BATCH):
            batch = shuffled[start : start + _BATCH]
            self._run(batch, [[*question.answer, self.ending] for question in batch]).loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimiser.step()
            optimiser.zero_grad()
        with tempfile.TemporaryDirectory() as folder:
            self.model.save_pretrained(folder, save_embedding_layers=False)

    @torch.no_grad()
    def p_yes(self, questions: Sequence[Question], size: int) -> None:
        self.model.eval()
        answers = [self.like.target.codec.encode_part(answer)[0] for answer in YES_NO]
        for start in range(0, len(questions), size):
            batch = questions[start : start + size]
            self._run(batch, [[]] * len(batch)).logits[:, -1, answers].softmax(dim=-1).tolist()

    def _run(self, batch: Sequence[Question], answers: Sequence[list[int]]) -> Any:
        prompter, layers, vectors = self.like.injection, self.like.layers, self._read(batch)
        rows = [
            prompter.tokens(layers, len(question.positions), question.text) + answer
            for question, answer in zip(batch, answers, strict=True)
        ]
        ids, mask = (tensor.to(self.device) for tensor in left_pad(rows))
        labels = torch.tensor(
            [[-100] * (ids.shape[1] - len(answer)) + answer for answer in answers], device=self.device
        )

        def inject(module: Any, args: Any, state: Tensor) -> Tensor:
            for row, question in enumerate(batch):
                slots = [
                    ids.shape[1] - len(rows[row]) + slot for slot in prompter.slots(layers, len(question.positions))
                ]
                added = state[row, slots].norm(dim=-1, keepdim=True) * torch.nn.functional.normalize(
                    vectors[row], dim=-1
                )
                state[row, slots] += added.detach().to(state.dtype)
            return state

        with self.blocks[1].register_forward_hook(inject):
            return self.model(
                input_ids=ids, attention_mask=mask, labels=labels if answers[0] else None, use_cache=False
            )

    @torch.no_grad()
    def _read(self, batch: Sequence[Question]) -> list[Tensor]:
        ids, mask = (tensor.to(self.device) for tensor in left_pad([question.target for question in batch]))
        states: list[Tensor] = []

        def keep(module: Any, args: Any, state: Tensor) -> None:
            states.append(state)
            if len(states) == len(self.like.layers):
                raise _Enough

        with ExitStack() as stack, self.model.disable_adapter(), suppress(_Enough):
            for layer in self.like.layers:
                stack.enter_context(self.blocks[layer].register_forward_hook(keep))
            self.model(input_ids=ids, attention_mask=mask, use_cache=False)
        places = [[position - len(question.target) for position in question.positions] for question in batch]
        return [torch.cat([state[row, at] for state in states]) for row, at in enumerate(places)]


def measure(bench: Bench) -> None:
    if not (bench.wants("oracle training") or bench.wants("oracle questions")):
        return
    scope, tasks = bench.scope, load_tasks()
    scale = 1 if bench.device.type == "cpu" else 16
    questions = training_questions(
        scope.codec, tasks, texts=max(1, scale * bench.options.rows // 32), drill=Drill(window=_WINDOW)
    )

    def train(examples: Sequence[Question]) -> Oracle:
        with tempfile.TemporaryDirectory() as folder:
            return train_oracle(scope, examples, folder, injection="released", layers=_LAYERS)

    oracle = train(questions[:3])
    plain = PlainOracle(bench, oracle)
    plain.train(questions[:2])
    if bench.wants("oracle training"):
        both: dict[str, Job] = {
            OURS: partial(train, questions),
            "transformers and PEFT": partial(plain.train, questions),
        }
        bench.compare(
            f"oracle training, {len(questions)} examples", both, warm_up={OURS: partial(train, questions[:3])}
        )
    if bench.wants("oracle questions"):
        eval_sets = [
            EvalSet.of(scope.codec, task, max(2, scale * bench.options.rows // 16), formats=["yes/no"])
            for task in tasks[:4]
        ]
        asked = [question for eval_set in eval_sets for _, question in eval_set.questions()]

        def ours() -> None:
            for eval_set in eval_sets:
                oracle_answers(oracle, eval_set, TargetVectors(scope, oracle.layers), False)

        peer = partial(plain.p_yes, asked, _BATCH if bench.device.type == "cpu" else 8 * _BATCH)
        bench.compare(f"oracle questions, {len(asked)} yes/no", {OURS: ours, "transformers and PEFT": peer})


if __name__ == "__main__":
    main(measure)
