import peft
import pytest
import torch
from reference import Reference, assert_close, random_tokens, vectors
from torch.optim.optimizer import register_optimizer_step_pre_hook

import parascope_tl as pt
from parascope_tl.engine.kernels import fast_kernels
from parascope_tl.oracle.adapter import Adapter
from parascope_tl.oracle.trainer import Example, Training, answer_loss, train

SITE = "blocks.1.hook_resid_post"
EXAMPLES = [Example(*pair) for pair in zip(random_tokens(3, 6, 4, 5), random_tokens(4, 1, 2, 3, seed=1), strict=True)]
VALUES = vectors(4, 32)


def injections(rows):
    return [pt.Inject(SITE, at=1, value=VALUES[rows])]


def test_loss_gradients_and_tokens_equal_plain_peft(family, folder_of, tmp_path):
    reference = Reference(folder_of(family))
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, use_rslora=True)
    plain = peft.get_peft_model(reference.model, config).eval()
    plain.save_pretrained(tmp_path)
    adapter = Adapter.load(pt.Scope.load(folder_of(family), device="cpu", dtype="float32"), tmp_path)
    for weight in (weight for name, weight in adapter.peft.named_parameters() if "lora_" in name):
        weight.requires_grad_()

    total, expected_tokens = 0, []
    for example, value in zip(EXAMPLES, VALUES, strict=True):
        edit = (SITE, 1, lambda h, v=value: h + h.norm() * v / v.norm())
        expected_tokens.append(reference.greedy(example.prompt, 5, [edit]))
        logits = reference.run(example.prompt + example.answer, [edit], grad=True)[0]
        answers = logits[len(example.prompt) - 1 : -1]
        total += torch.nn.functional.cross_entropy(answers, torch.tensor(example.answer), reduction="sum")
    (total / 10).backward()
    loss = answer_loss(adapter, EXAMPLES, injections([0, 1, 2, 3]))
    loss.backward()
    assert_close(loss, total / 10)
    ours, theirs = ({n: w.grad for n, w in model.named_parameters() if "lora_" in n} for model in (adapter.peft, plain))
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=2e-3)
    prompts = [example.prompt for example in EXAMPLES]
    found = adapter.scope.generate(
        prompts, hooks=injections([0, 1, 2, 3]), max_tokens=5, temperature=0, ignore_eos=True
    )
    assert [reply.tokens for reply in found] == expected_tokens


def test_a_trained_adapter_loads_in_plain_peft_and_leaves_the_base_alone(family, folder_of, tmp_path):
    scope, tokens = pt.Scope.load(folder_of(family), device="cpu", dtype="float32"), torch.tensor(random_tokens(6))
    before, trainable = scope.model(tokens), [weight.requires_grad for weight in scope.model.parameters()]
    adapter = Adapter.create(scope, rank=4, alpha=8)
    losses = train(adapter, EXAMPLES, injections, Training(epochs=12, batch_size=4, rate=1e-2))["losses"]
    assert losses[-1] < 0.8 * losses[0]
    adapter.save(tmp_path)
    plain = peft.PeftModel.from_pretrained(Reference(folder_of(family)).model, tmp_path)
    assert_close(plain(input_ids=tokens).logits, adapter.peft(input_ids=tokens).logits)
    assert torch.equal(scope.model(tokens), before)
    assert [weight.requires_grad for weight in scope.model.parameters()] == trainable
    embedding = adapter.peft.get_input_embeddings().weight
    assert embedding.data_ptr() == scope.model.original_model.get_input_embeddings().weight.data_ptr()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_the_quick_kernels_apply_an_adapter_as_peft_does(folder_of, dtype, tolerance):
    scope, tokens = pt.Scope.load(folder_of("llama"), device="cpu", dtype=dtype), torch.tensor(random_tokens(6))
    model = Adapter(scope, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)).peft
    with torch.no_grad():
        expected = model(input_ids=tokens).logits.float()
        with fast_kernels(model):
            found = model(input_ids=tokens).logits.float()
    assert (found - expected).norm() < tolerance * expected.norm() < (scope.model(tokens) - expected).norm()


def test_a_checkpoint_resumes_exactly(llama, tmp_path):
    training = Training(epochs=4, batch_size=2, rate=1e-2)

    def run(name, stop_at=None):
        steps = iter(range(99))

        def hooks(rows):
            if next(steps) == stop_at:
                raise KeyboardInterrupt
            return injections(rows)

        adapter = Adapter.create(llama, rank=4, alpha=8, dropout=0.2)
        losses = train(adapter, EXAMPLES, hooks, training, checkpoint=tmp_path / name, checkpoint_every=3)["losses"]
        return losses, adapter.peft.state_dict(), next(steps)

    with pytest.raises(KeyboardInterrupt):
        run("stopped", stop_at=4)
    resumed, whole = run("stopped"), run("whole")
    torch.testing.assert_close(resumed[:2], whole[:2], atol=0, rtol=0)
    assert (resumed[2], whole[2]) == (5, 8)
    with pytest.raises(pt.ParascopeError, match="rate is"):
        train(Adapter.create(llama, 4, 8), EXAMPLES, injections, Training(), checkpoint=tmp_path / "whole")


def test_the_learning_rate_rises_and_falls_and_no_step_is_wasted(llama):
    rates = []
    with register_optimizer_step_pre_hook(lambda optimiser, *_: rates.append(optimiser.param_groups[0]["lr"])):
        train(Adapter.create(llama, 2, 4), EXAMPLES, injections, Training(epochs=5, rate=0.012, warm_up=0.4))
    assert rates == pytest.approx([0.006, 0.012, 0.009, 0.006, 0.003])


def test_an_adapter_for_another_model_is_refused(llama, folder_of, tmp_path):
    Adapter.create(llama, rank=2, alpha=2).save(tmp_path)
    with pytest.raises(pt.ParascopeError, match="does not fit"):
        Adapter.load(pt.Scope.load(folder_of("gpt2")), tmp_path)


def test_only_a_bridge_takes_an_adapter(load, model_class):
    if model_class == "bridge":
        assert len(Adapter.create(load("llama"), rank=2, alpha=2).scope.generate([[5]], max_tokens=2)) == 1
    else:
        with pytest.raises(pt.ParascopeError, match="needs a TransformerBridge"):
            Adapter.create(load("llama"), rank=2, alpha=2)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 0.01), ("bfloat16", 0.3)])
def test_training_on_a_gpu_follows_the_cpu(folder_of, family, dtype, tolerance):
    if family == "gpt2":
        pytest.skip("its own dropout draws differently on each device")

    def losses(**place):
        adapter = Adapter.create(pt.Scope.load(folder_of(family), **place), rank=4, alpha=8)
        return train(adapter, EXAMPLES, injections, Training(epochs=8, batch_size=4, rate=1e-2))["losses"]

    assert losses(device="cuda", dtype=dtype) == pytest.approx(losses(device="cpu", dtype="float32"), abs=tolerance)
