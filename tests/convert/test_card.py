"""The model card's claims are those of the files beside it."""

import random
from dataclasses import astuple
from xml.etree import ElementTree

import published_models
import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file
from tiny_models import VOCABULARY, tiny_tokenizer, write_tiny_model

import tailbite
from tailbite.convert.calibration.text import Passages, rows_from_passages
from tailbite.convert.output.card import PLOT
from tailbite.convert.output.folder import WORK
from tailbite.convert.output.licence import licence_of
from tailbite.convert.output.work import Work
from tailbite.evaluate.divergence import compare
from tailbite.evaluate.job import _DecodedExperts, _DecodedLinear
from tailbite.trellis.experts.module import TrellisExperts
from tailbite.trellis.linear.module import TrellisLinear

pytestmark = pytest.mark.filterwarnings("ignore:tailbite will run", "ignore:the calibration text")


def convert(source, folder, *, release_had_none=False, **options):
    """Returns the report, and the saved text. The conversion is interrupted once."""

    def stop(stage, *_):
        if stage == "Measuring sensitivity":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tailbite.quantize(source, folder, device="cpu", progress=stop, **options)
    text, _ = Work(folder / WORK).load("text")
    if release_had_none:
        Work(folder / WORK).save("text", ({"rows": text["rows"]}, None))
    return tailbite.quantize(source, folder, device="cpu", **options), text


def load_exactly(folder):
    """The kernels' own error of 2e-4 can turn a near tie, and one of 48 tokens is 2% of the agreement."""
    model = tailbite.load(folder, device="cpu")
    decoders = {TrellisLinear: _DecodedLinear, TrellisExperts: _DecodedExperts}
    for path, module in list(model.named_modules()):
        if decoder := decoders.get(type(module)):
            model.set_submodule(path, decoder(module))
    return model


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("phi3", {"head_bits": 16}), ("gemma3_text", {"embed_bits": 3, "head_bits": 3}), ("mixtral", {"effort": "best"})],
)
def test_the_figures_are_those_of_the_loaded_model(tmp_path, architecture, options):
    source = write_tiny_model(tmp_path / "source", architecture)
    weights = source / "model.safetensors"  # in 16 bits as published, so that the output keeps what it does not pack
    save_file({name: x.bfloat16() for name, x in load_file(weights).items()}, weights, {"format": "pt"})
    (source / "README.md").write_text("---\nlicense: other\nlicense_name: ours-1.0\nlicense_link: LICENSE\n---\n")
    (source / "LICENSE").write_text("Terms.")
    report, text = convert(source, tmp_path / "out", bits=3.2, **options)
    assert not any((piece == text["rows"].view(-1, len(piece))).all(1).any() for piece in text["held"])
    expected = compare(load_exactly(report.folder), load_exactly(source), text["held"])
    assert astuple(report.held_out)[:-1] == pytest.approx(astuple(expected)[:-1], rel=0.01)
    assert len(report.drift) == 2 and all(0 < share < 0.5 for share in report.drift)

    card = ModelCard.load(report.folder / "README.md")
    assert (card.data.license, card.data.license_name, card.data.license_link) == ("other", "ours-1.0", "LICENSE")
    assert f"| {report.held_out.kl:.3g} |" in card.text and f"| {report.held_out.perplexity:.2f} |" in card.text
    assert "`ours-1.0`" in card.text and "see `LICENSE`" in card.text and "ExLlamaV3" in card.text
    labels = " ".join(element.text or "" for element in ElementTree.parse(report.folder / PLOT).iter())
    assert "hidden state" in labels and "Bits a weight" in labels


def test_text_that_the_first_release_wrote_is_kept_though_none_is_held_out(tmp_path):
    source = write_tiny_model(tmp_path / "source", num_hidden_layers=1, num_key_value_heads=4)
    report, _ = convert(source, tmp_path / "out", release_had_none=True)
    card = (report.folder / "README.md").read_text()
    assert report.held_out is None and "not measured" in card and "do not state them" in card


def test_the_card_warns_that_exllamav3_runs_minimax_without_its_biases(tmp_path):
    report, _ = convert(published_models.write("minimax_m2", tmp_path / "source"), tmp_path / "out")
    card = (report.folder / "README.md").read_text()
    assert "ExLlamaV3 can run it" in card and "routing biases" in card


def test_held_out_rows_of_a_file_are_of_other_passages(tmp_path):
    chance, file = random.Random(0), tmp_path / "text.jsonl"
    file.write_text("\n".join(f'"{chr(65 + line) * chance.randint(20, 90)}"' for line in range(26)))
    options = {"length": 32, "vocabulary": VOCABULARY, "seed": 0}
    for count in (1, 4, 24):
        calibration, held_out = rows_from_passages(Passages(file), tiny_tokenizer(), rows=count, **options)
        assert held_out.shape == (1, 32) and not torch.isin(held_out, calibration).any()
    assert rows_from_passages(Passages(file), tiny_tokenizer(), rows=99, **options).held_out is None


@pytest.mark.parametrize(
    ("content", "fields"),
    [
        (b"\xef\xbb\xbf\r\n---\r\nlicense: apache-2.0\r\n---\r\nText.", {"license": "apache-2.0"}),
        (b"---\nlicense:\n- mit\n- cc-by-4.0\n---\n", {"license": ["mit", "cc-by-4.0"]}),
        (b"---\nlicense_link: https://example.org/a.txt\n---\n", {"license_link": "https://example.org/a.txt"}),
        (b"---\nlicense: <script>\nlicense_name: {a: 1}\nlicense_link: /home/me/terms\n---\n", {}),
        (b"---\nlicense: [\n---\n", {}),
        (b"license: mit", {}),
    ],
)
def test_the_licence_is_the_sources_cards(tmp_path, content, fields):
    (tmp_path / "README.md").write_bytes(content)
    assert licence_of(tmp_path, []).fields == fields
