"""sonar-space's real pipelines on a tiny SONAR. All but the first two tests need the [sonar] extra."""

import sys
from dataclasses import replace
from unittest.mock import Mock

import pytest
import sentencepiece
import tiny
import torch

import parascope_tl as pt
from parascope_tl.decoders.baselines import AutoDecoded
from parascope_tl.decoders.sonar import Sonar

TEXTS = [text for story in tiny.STORIES.values() for text in story]


def test_without_the_extra_the_error_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(pt.ParascopeError, match=r"pip install '\.\[sonar\]'.*non-commercial"):
        Sonar.load()


def test_a_failed_download_is_one_line(monkeypatch):
    class AssetDownloadError(Exception):
        pass

    def fail(*args, **kwargs):
        raise AssetDownloadError("The download of the checkpoint has failed.\nSee the nested exception.")

    monkeypatch.setattr("parascope_tl.decoders.sonar._pipelines", lambda: Mock(TextToEmbeddingModelPipeline=fail))
    with pytest.raises(pt.ParascopeError, match=r"Check the connection.*checkpoint has failed\.$"):
        Sonar.load("cpu")


@pytest.fixture(scope="module")
def sonar(tmp_path_factory):
    pytest.importorskip("soundfile")
    pytest.importorskip("sonar")
    import fairseq2
    from fairseq2.context import get_runtime_context
    from fairseq2.data.text.tokenizers.nllb import NllbTokenizer
    from fairseq2.models.sequence import SequenceBatch
    from fairseq2.nn.padding import pad_seqs
    from sonar.models.sonar_text import config, factory

    path = tmp_path_factory.mktemp("sonar") / "pieces.model"
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXTS),
            model_writer=file,
            model_type="word",
            vocab_size=21,
            hard_vocab_limit=False,
            minloglevel=2,
        )
    fairseq2.setup_fairseq2()
    tokenizer = NllbTokenizer(path, ["eng_Latn"], "eng_Latn")
    small = {"model_dim": 32, "ffn_inner_dim": 64, "num_encoder_layers": 1, "num_decoder_layers": 1}
    small |= {"num_encoder_attn_heads": 2, "num_decoder_attn_heads": 2, "vocab_info": tokenizer.vocab_info}
    torch.manual_seed(0)
    encoder, decoder = (
        make(replace(get_runtime_context().get_config_registry(kind).get("basic"), **small)).create_model().eval()
        for kind, make in [
            (config.SonarTextEncoderConfig, factory.SonarTextEncoderFactory),
            (config.SonarTextDecoderConfig, factory.SonarTextDecoderFactory),
        ]
    )
    pad = tokenizer.vocab_info.pad_idx
    (source, source_mask), (target, _) = (
        pad_seqs(
            [tokenizer.create_encoder(task="translation", lang="eng_Latn", mode=mode)(text) for text in TEXTS], pad
        )
        for mode in ("source", "target")
    )
    optimiser = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 5e-3)
    for _ in range(150):
        vectors = encoder(SequenceBatch(source, source_mask)).sentence_embeddings
        logits = decoder.project(*decoder.decode(target[:, :-1], None, vectors[:, None], None)).logits
        torch.nn.functional.cross_entropy(logits.transpose(1, 2), target[:, 1:], ignore_index=pad).backward()
        optimiser.step()
        optimiser.zero_grad()
    return Sonar.load("cpu", encoder=encoder, decoder=decoder, tokenizer=tokenizer)


def test_through_probe_and_decode(sonar, corpus):
    acts = corpus.take("test")
    # The tiny SONAR has no digits, so it drops the number that tells the corpus's texts apart.
    truths = [[paragraph.text.rstrip(" 0123456789")] * 2 for paragraph in acts.paragraphs]
    assert AutoDecoded(sonar).decode(acts, samples=2, max_tokens=16) == truths
    guesses = pt.TAE(pt.fit_probe(corpus, sonar.encoder), sonar).decode(acts, samples=2, max_tokens=16)
    assert sum(guess == truth for guess, truth in zip(guesses, truths, strict=True)) > 0.7 * len(acts)


@pytest.mark.filterwarnings("ignore:For 1 input tensors")
def test_the_pipelines_traps(sonar):
    embeddings = sonar.encoder.embed(["The tide " * 400, "The tide"])
    assert embeddings.truncated.tolist() == [True, False]
    assert not embeddings.vectors.is_inference()
    for mistake in ("a bare string", []):
        with pytest.raises(pt.ParascopeError, match="list of texts"):
            sonar.encoder.embed(mistake)
