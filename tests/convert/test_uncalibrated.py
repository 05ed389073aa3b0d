"""Draft layers and packed embeddings."""

import json

import published_models
import pytest
import torch
from safetensors.torch import load_file, save_file

import tailbite
from tailbite.convert.rounding.embedding import pack_embedding
from tailbite.errors import InputError
from tailbite.trellis.embedding import TrellisEmbedding
from tailbite.trellis.linear.tensors import read_layer

TOKENS = torch.randint(3, 260, (1, 64), generator=torch.Generator().manual_seed(0))
EXPERTS = "mtp.layers.0.mlp.experts"


class Stop(Exception):
    pass


def convert(source, folder, **options):
    return tailbite.quantize(source, folder, **{"bits": 8, "effort": "fast", "device": "cpu"} | options)


def distance(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


@pytest.mark.parametrize("form", ["apart", "stacked", "fp8"])
def test_draft_layers_hold_the_sources_weights(tmp_path, device, form):
    source = published_models.write("qwen3_5_moe", tmp_path / "source")
    before = load_file(source / "model.safetensors")
    tensors = dict(before)
    if form == "stacked":
        gate, up, down = (
            torch.stack([tensors.pop(f"{EXPERTS}.{number}.{name}_proj.weight") for number in range(4)])
            for name in ("gate", "up", "down")
        )
        tensors |= {f"{EXPERTS}.gate_up_proj": torch.cat([gate, up], 1), f"{EXPERTS}.down_proj": down}
    if form == "fp8":
        for name in (name for name in before if name.startswith(EXPERTS)):
            tensors[name] = (before[name] * 64).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.full((1, 1), 1 / 64)
    save_file(tensors, source / "model.safetensors")
    report = convert(source, tmp_path / "out", device=device)
    after = load_file(report.folder / "model.safetensors")
    assert len(report.drafts) == 20 and {layer.bits for layer in report.drafts} == {4}
    assert json.loads((report.folder / "config.json").read_text())["quantization_config"]["mtp_bits"] == 4
    assert not any("_scale" in name or "gate_up" in name for name in after)
    for name in (name for name in before if name.startswith("mtp.")):
        if name in after:
            assert torch.equal(after[name], before[name].to(after[name].dtype))
        else:
            weight = read_layer(name.removesuffix(".weight"), after).weight_matrix(torch.float32)
            assert distance(weight.T, before[name]) < 0.085


def test_saved_drafts_are_kept_unless_their_weights_have_changed(tmp_path):
    def stop(stage, *_):
        if stage == "Quantizing the embedding":
            raise Stop

    source, stages = published_models.write("glm4_moe", tmp_path / "source"), set()
    for folder in "same", "changed":
        with pytest.raises(Stop):
            convert(source, tmp_path / folder, embed_bits=8, progress=stop)
    with pytest.raises(InputError, match=r"embed bits \(8, not 16\)"):
        convert(source, tmp_path / "same")
    convert(source, tmp_path / "same", embed_bits=8, progress=lambda stage, *_: stages.add(stage))
    assert "Quantizing draft layers" not in stages

    tensors, key = load_file(source / "model.safetensors"), "model.layers.2.eh_proj"
    tensors[f"{key}.weight"] *= -1
    save_file(tensors, source / "model.safetensors")
    assert convert(source, tmp_path / "changed", embed_bits=8).resumed_blocks == 2
    weight = read_layer(key, load_file(tmp_path / "changed" / "model.safetensors")).weight_matrix(torch.float32)
    assert distance(weight.T, tensors[f"{key}.weight"]) < 0.085


@pytest.mark.parametrize("bits", range(1, 9))
def test_an_embedding_is_packed_near_the_bound(device, bits):
    generator = torch.Generator().manual_seed(bits)
    table = torch.randn(12, 512, generator=generator) * torch.logspace(-2, 1, 12)[:, None]
    table[0] = 0  # as a padding token's row may be
    tensors, error = pack_embedding("e", table, bits, torch.device(device), seed=0, prune=True, advance=lambda _: None)
    rows = TrellisEmbedding(tensors["e.trellis"], tensors["e.signs"], 512, dtype=torch.float32)(torch.arange(12))
    assert not rows[0].any() and max(map(distance, rows[1:], table[1:])) < 1.6 * 2**-bits
    assert error == pytest.approx(distance(rows, table) ** 2, rel=0.01)


@pytest.mark.parametrize("family", ["gemma4", "gpt_oss"])  # tied and scaled; of a width that needs padding
def test_a_model_with_a_packed_embedding_loads(tmp_path, device, family):
    source = published_models.write(family, tmp_path / "source", plain=True)
    report = convert(source, tmp_path / "out", head_bits=8, embed_bits=8, device=device)
    tensors = load_file(report.folder / "model.safetensors")
    key = report.embedding.key
    assert {name for name in tensors if "embed_tokens" in name} == {f"{key}.signs", f"{key}.trellis"}
    assert report.size == sum(tensor.nbytes for tensor in tensors.values())
    found, expected = (tailbite.load(folder, device="cpu")(TOKENS).logits for folder in (report.folder, source))
    assert distance(found, expected) < 0.025


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"embed_bits": 2.5}, "the embedding cannot take 2.5"),
        ({"embed_bits": 0}, "the embedding cannot take 0"),
        ({"embed_bits": 4, "head_bits": 16}, "head is its embedding"),
    ],
)
def test_bad_rates_of_the_embedding(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        convert(published_models.write("gemma3", tmp_path / "source"), tmp_path / "out", **options)
