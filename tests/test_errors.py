import pytest
import torch

import parascope_tl as pt
from parascope_tl.engine import loading

SITE = "blocks.1.hook_resid_post"
ROWS = [[5, 6, 7], [8, 9]]


def edited(kind=pt.Patch, site=SITE, at=-1, shape=(32,), fill=1.0):
    return lambda scope: scope.generate(ROWS, hooks=[kind(site, at, torch.full(shape, fill))], max_tokens=2)


MISTAKES = [
    (edited(site="blocks.1.hook_resid_pots"), r"Unknown hook point.*nearest are blocks\.1\.hook_resid_post"),
    (lambda s: s.generate(ROWS, hooks=[("blocks.9.hook_mlp_out", print)]), "Unknown hook point.*layers 0 to 2"),
    (lambda s: s.capture(ROWS, "blocks.*.nothing", at=0), "Unknown hook point"),
    (lambda s: s.capture(ROWS, "blocks.0.attn.hook_result", at=0), "switched off.*use_attn_result"),
    (lambda s: s.capture(ROWS, layers=[7], at=0), "out of range. Use 0 to 2"),
    (lambda s: s.capture(ROWS, at=2), "position 2 is out of range for row 1.*from -2 to 1"),
    (lambda s: s.capture(ROWS, at=[[0], [0, 0.5]]), "not a position"),
    (lambda s: s.capture(ROWS, at="the sea"), r"not a position.*pt\.Span"),
    (lambda s: s.capture(ROWS, at=0.5), "not a position"),
    (edited(at=-3), "position -3 is out of range"),
    (edited(at=40), "position 40 is out of range"),
    (edited(shape=(31,)), r"shape \(31,\).*\(32,\)"),
    (edited(shape=(3, 32)), r"shape \(3, 32\).*2 rows"),
    (edited(fill=torch.nan), "NaN"),
    (edited(pt.Inject, fill=0.0), "zero vector"),
    (lambda s: s.generate(ROWS, hooks=[print]), "not a hook"),
    (lambda s: s.generate([]), "input is empty"),
    (lambda s: s.generate(["ok", ""]), "Input 1 is empty"),
    (lambda s: s.write([" "]), "is empty"),
    (lambda s: s.generate([[99999]]), "ids outside"),
    (lambda s: s.generate(ROWS, temperature=-1), "temperature"),
    (lambda s: s.generate(ROWS, max_new_tokens=3), "no setting called 'max_new_tokens'.*max_tokens"),
    (lambda s: s.write("Hi", stop="chapter"), "Unknown boundary rule"),
    (lambda s: pt.layer_scrub(s, ("cats", "dogs")), "list of pairs"),
    (lambda s: s.generate(ROWS, samples=0), "samples must be at least 1"),
    (lambda s: s.read("Hi", " \n\n"), "no boundary"),
    (lambda s: s.capture(["Just a text."]), "no boundary.*at=-1"),
    (lambda s: s.capture([[5] * 513], at=0), "513 tokens.*context holds 512"),
    (lambda s: s.generate([[5] * 500], max_tokens=20), "lower max_tokens to 12"),
    (lambda s: pt.Continuation(s).decode(s.capture(ROWS, SITE, at=-1)), "continuation needs.*holds"),
    (lambda s: pt.Continuation(s).decode(s.capture(ROWS, at=[0, 1])), "one position"),
]


def test_mistakes_name_cause_and_fix_and_leave_the_model_clean(scope):
    tokens = torch.tensor(ROWS[:1])
    before = scope.model(tokens)
    for mistake, message in MISTAKES:
        with pytest.raises(pt.ParascopeError, match=message):
            mistake(scope)
        assert not any(point._forward_hooks or point.fwd_hooks for point in scope.model.hook_dict.values())
    assert torch.equal(scope.model(tokens), before)


def test_a_model_without_a_chat_template(folder_of):
    scope = pt.Scope.load(folder_of("gpt2"))
    scope.tokenizer.chat_template = None
    with pytest.raises(pt.ParascopeError, match=r"no chat template.*leave `chat` unset"):
        scope.write(["Hi"], chat=True)
    assert scope.write(["Hi"], max_tokens=3)[0].prompt_length == len(scope.codec.encode("Hi"))


def test_a_missing_or_gated_model(tmp_path, monkeypatch):
    for name in (tmp_path, tmp_path / "absent"):
        with pytest.raises(pt.ParascopeError, match=r"Cannot load the model.*folder"):
            pt.Scope.load(name)

    def gated(*args, **kwargs):
        raise OSError("You are trying to access a gated repo.\nMore lines.")  # as transformers does

    monkeypatch.setattr(loading, "find_adapter_config_file", gated)
    with pytest.raises(pt.ParascopeError, match=r"some/model.*hf auth login.*gated repo"):
        pt.Scope.load("some/model")


def test_other_objects_devices_and_types(reference):
    with pytest.raises(pt.ParascopeError, match=r"Scope\.load"):
        pt.Scope(reference.model.base_model)
    with pytest.raises(pt.ParascopeError, match="not available"):
        pt.Scope.load("unused", device="abacus")
    with pytest.raises(pt.ParascopeError, match="Unknown dtype"):
        pt.Scope.load("unused", dtype="int3")


def test_sublayers_that_do_not_add_up_are_refused(load, family):
    scope = load(family)
    # Rescale between the hook point and the sum, as a post-norm that the hook names miss would.
    point = scope.model.hook_dict["blocks.1.hook_mlp_out"]
    point._call_impl = lambda *args, call=point._call_impl: 3 * call(*args)
    with pytest.raises(pt.ParascopeError, match=r"layer 1.*do not add up.*hook_resid_post"):
        scope.capture(ROWS, "hook_mlp_out", at=-1)
    assert len(scope.capture(ROWS, at=-1)) == 2
