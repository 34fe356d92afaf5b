import pytest
import torch
from matplotlib.figure import Figure
from reference import assert_close, random_tokens, slow

import parascope_tl as pt


def changed(tokens, *places):
    return [token + (place in places) for place, token in enumerate(tokens)]


def metric(logits):
    return logits.log_softmax(-1)[:, 7] - logits[:, 9]


def by_loop(reference, clean, corrupted, site, places, part=slice(None)):
    """The mean metric, with `part` of the site patched at each pair's `places`."""
    last = []
    for source, target, chosen in zip(clean, corrupted, places, strict=True):
        states = reference.run(source, read=[site])[1][site]

        def patch(place, states=states):
            def edit(vector):
                vector[part] = states[place, part]
                return vector

            return site, place, edit

        last.append(reference.run(target, list(map(patch, chosen)))[0][-1])
    return float(metric(torch.stack(last)).mean())


def test_patching_by_position_is_a_plain_loop(scope, reference):
    clean = random_tokens(7, 5)
    corrupted = [changed(clean[0], 3), changed(clean[1], 2, 4)]
    sites = ["hook_resid_pre", "hook_mlp_out"]
    found = pt.activation_patching(scope, clean, corrupted, metric, sites=sites, layers=[0, 1], at=slice(-5, None))
    table = found.table
    assert list(table.position[:5]) == [2, 3, 4, 5, 6]
    assert len(table) == 2 * 2 * 5
    expected = [
        by_loop(reference, clean, corrupted, r.site, [[r.position], [r.position - 2]]) for r in table.itertuples()
    ]
    assert_close(list(table.metric), expected)
    assert_close(found.corrupted, by_loop(reference, clean, corrupted, table.site[0], [[], []]))
    assert_close(found.clean, by_loop(reference, clean, clean, table.site[0], [[], []]))


@pytest.mark.parametrize("at", ["all", -1])
def test_patching_by_head_is_a_plain_loop(scope, reference, at):
    clean = random_tokens(6, 4, 3)
    corrupted = [changed(clean[0], 3), changed(clean[1], 0), clean[2]]
    table = pt.activation_patching(scope, clean, corrupted, metric, over="heads", layers=[0, 1], at=at).table
    places = [range(len(tokens))[slice(None) if at == "all" else slice(-1, None)] for tokens in clean]
    width = scope.model.cfg.d_head
    expected = [
        by_loop(reference, clean, corrupted, row.site, places, slice(row.head * width, (row.head + 1) * width))
        for row in table.itertuples()
    ]
    assert len(table) == 2 * scope.model.cfg.n_heads
    assert_close(list(table.metric), expected)


@pytest.mark.parametrize("over", ["positions", "heads"])
def test_the_grid_is_a_call_a_layer_and_the_same_in_smaller_calls(llama, over, monkeypatch):
    clean = random_tokens(6, 6)
    arguments, calls, logits = (clean, [changed(tokens, 2) for tokens in clean], metric), [], pt.Scope.logits
    monkeypatch.setattr(pt.Scope, "logits", lambda *given, **more: calls.append(given[1]) or logits(*given, **more))
    whole = pt.activation_patching(llama, *arguments, over=over).table
    assert list(map(len, calls)) == [2, 2] + [2 * 4] * llama.n_layers  # four heads, or the positions from the third
    monkeypatch.setattr("parascope_tl.analysis.patching._ROWS_A_CALL", 6)
    assert_close(list(pt.activation_patching(slow(llama), *arguments, over=over).table.metric), list(whole.metric))


def test_the_changed_word_restores_everything_at_the_start_and_the_plot_shows_it(llama):
    clean, corrupted = ([{"role": "user", "content": f"Say ${word}$ now"}] for word in "xy")
    difference = pt.logit_difference(llama, [("3", "4")])
    found = pt.activation_patching(llama, clean, corrupted, difference, at=pt.Turn("user"))
    logits = llama.logits(clean)[0, 0, llama.tokenizer.convert_tokens_to_ids(["3", "4"])]
    assert found.clean == pytest.approx(float(logits[0] - logits[1]))
    first = found.table.query("layer == 0")
    assert "".join(first.token) == "Say $x$ now"
    assert_close(list(first.effect), [float(token == "x") for token in first.token])
    assert found.top(1).effect.abs()[0] == found.table.effect.abs().max()
    axes = Figure().subplots()
    assert found.plot(ax=axes) is axes.figure
    assert_close(axes.images[0].get_array().flatten().tolist(), list(found.table.effect))
    assert found.plot().png()


@pytest.mark.parametrize(
    ("clean", "corrupted", "options", "message"),
    [
        ([[5, 6]], [[5, 7, 8]], {}, "Pair 0 has 2 clean tokens and 3"),
        ([[5, 6], [5, 6]], [[5, 7]], {}, "2 clean inputs and 1"),
        ([[5, 6], [5, 6, 7]], [[5, 7], [5, 6, 8]], {}, r"at=slice\(-2, None\)"),
        ([[5, 6]], [[5, 7]], {"at": 0}, "same at these positions"),
        ([[5, 6]], [[5, 7]], {"over": "heads", "sites": "hook_mlp_out"}, "no head axis"),
        ([[5, 6]], [[5, 7]], {"over": "neurons"}, "'positions' or 'heads'"),
        ([[5, 6]], [[5, 7]], {"metric": lambda logits: 1}, "finite, and differ"),
    ],
)
def test_what_makes_no_grid_is_refused(llama, clean, corrupted, options, message):
    with pytest.raises(pt.ParascopeError, match=message):
        pt.activation_patching(llama, clean, corrupted, **{"metric": metric} | options)


def test_an_answer_of_several_tokens_is_refused(llama):
    with pytest.raises(pt.ParascopeError, match="'34' is 2 tokens"):
        pt.logit_difference(llama, [("3", "34")])
