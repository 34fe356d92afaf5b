import pandas as pd
import pytest
import torch
from reference import assert_close, random_tokens

import parascope_tl as pt
from parascope_tl.analysis.comparison import decode_all
from parascope_tl.analysis.scrub import Scrub, depth_of, hybrids
from parascope_tl.analysis.topic_pairs import TopicPair

GREEDY = {"temperature": 0.0, "ignore_eos": True, "stop": None, "max_tokens": 6}


@pytest.mark.parametrize("options", [{}, {"mode": "sublayers"}, {"layers": [1]}, {"slots": 3, "blank": "So:"}], ids=str)
def test_continuation_equals_the_reference(scope, reference, options):
    donors, decoder = random_tokens(9, 4), pt.Continuation(scope, **options)
    decoded = decoder.decode(scope.capture(donors, decoder.sites, at=-1), samples=2, **GREEDY)
    slots = range(len(decoder.prompt) - options.get("slots", 1), len(decoder.prompt))
    for donor, texts in zip(donors, decoded, strict=True):
        states = reference.run(donor, read=decoder.sites)[1]
        edits = [(site, slot, lambda h, v=state[-1]: v) for site, state in states.items() for slot in slots]
        assert texts == [reference.text_after(decoder.prompt, reference.greedy(decoder.prompt, 6, edits))] * 2


@pytest.mark.parametrize("mode", ["states", "sublayers"])
def test_transplanting_a_token_onto_itself_changes_nothing(scope, mode):
    decoder = pt.Continuation(scope, mode=mode)
    acts, tokens = scope.capture([decoder.prompt], decoder.sites, at=-1), torch.tensor([decoder.prompt])
    with scope.hooks(*decoder.patches(acts)):
        patched = scope.model(tokens)
    assert_close(patched, scope.model(tokens))
    assert decoder.decode(acts, **GREEDY) == pt.Blind(scope).decode(acts, **GREEDY)


def test_first_token_only_passes_on_the_first_token_and_nothing_else(scope, reference):
    (donor,) = random_tokens(7)
    decoder, first = pt.FirstTokenOnly(scope), reference.greedy(donor, 1)
    expected = reference.text_after(decoder.prompt, first + reference.greedy(decoder.prompt + first, 5))
    assert decoder.decode(scope.capture([donor], at=-1), **GREEDY) == [[expected]]


def test_a_hybrids_two_ends_are_the_pure_runs(scope):
    acts = scope.capture(random_tokens(5, 8), at=-1)
    mixed = hybrids(acts, [(0, 1, 0), (0, 1, 4), (0, 1, 2)])
    decoder = pt.Continuation(scope)
    assert decoder.decode(mixed[:2], **GREEDY) == decoder.decode(acts[[1, 0]], **GREEDY)
    assert torch.equal(mixed.values[2], torch.cat([acts.values[0, :2], acts.values[1, 2:]]))


PAIR = TopicPair("sea", "trucks", paragraph_a="The tide rises.", paragraph_b="9999 ####")


class ReadsOneSite(pt.Decoder):
    """Says the true paragraph of whichever donor gave it the state after layer 1."""

    name = "known answer"

    def __init__(self, scope):
        self.sites = scope.sites()
        self.a = scope.capture(scope.read(PAIR.prompt("sea"), f"{PAIR.opening}\n\nThe"))[1]

    def guess(self, acts, samples, **settings):
        site = "blocks.1.hook_resid_post"
        from_a = (acts[site] - self.a[site]).abs().amax(dim=(1, 2)) < 1e-3
        return [[PAIR.paragraph_a if is_a else PAIR.paragraph_b] * samples for is_a in from_a]


def test_the_scrub_finds_a_known_depth(llama, embedder):
    scrub = pt.layer_scrub(llama, [PAIR], decoder=ReadsOneSite(llama), embedder=embedder, samples=3)
    assert list(scrub.switches.lost) == list(scrub.switches.gained) == [depth_of("blocks.1.hook_resid_post") + 1] * 2
    curve = scrub.curve.query("direction == 'A below' and reference == 'A'")
    assert list(curve.depth) == [0, 1, 2, 3, 4]
    assert list(curve.best > 0.9999) == [False, False, False, True, True]


def test_no_switch_is_reported_when_the_ends_do_not_differ():
    noise = torch.randn(2, 40, generator=torch.Generator().manual_seed(0)).numpy()
    samples = pd.DataFrame(
        {"pair": 0, "direction": "A below", "depth": [0, 1, 2, 3] * 10, "cosine_a": noise[0], "cosine_b": noise[1]}
    )
    assert Scrub([PAIR], [], samples).switches[["lost", "gained"]].isna().all(axis=None)


def test_on_real_weights_continuation_beats_first_token_which_beats_blind(smol):
    topics = ["tides", "jazz", "honeybees", "chess", "volcanoes", "coffee", "vaccines", "castles", "sleep", "robots"]
    prompts = [f"Write three short paragraphs about {topic}." for topic in topics]
    _, acts = smol.write_and_capture(prompts, max_tokens=130)
    decoders = [pt.Continuation(smol), pt.FirstTokenOnly(smol), pt.Blind(smol)]
    samples = decode_all(decoders, acts, samples=3, max_tokens=20)
    cosine = pt.Embedder().cosine(list(samples.reference), list(samples.candidate)).cosine
    means = cosine.groupby(samples.method).mean()
    assert means["continuation"] > means["first token only"] > means["blind"]


def test_continuation_transplants_only_the_chosen_sites_and_heads(scope, reference):
    (donor,), decoder = random_tokens(9), pt.Continuation(scope, sites="attn.hook_z", heads=[1, 2], layers=[0, 1])
    assert decoder.sites == ["blocks.0.attn.hook_z", "blocks.1.attn.hook_z"]
    edits = [
        (site, len(decoder.prompt) - 1, lambda z, new=state[-1]: torch.cat([z[:8], new[8:24], z[24:]]))
        for site, state in reference.run(donor, read=decoder.sites)[1].items()
    ]
    expected = reference.text_after(decoder.prompt, reference.greedy(decoder.prompt, 6, edits))
    assert decoder.decode(scope.capture([donor], decoder.sites, at=-1), **GREEDY) == [[expected]]
