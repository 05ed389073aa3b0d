"""Gemma 4 E2B and E4B: blocks that read earlier blocks' keys, and that have embeddings of their own."""

from copy import deepcopy

import published_models
import pytest
import torch
from fused_models import assert_agrees
from published_models import FULL, SLIDING
from safetensors.torch import load_file, save_file
from tiny_models import write_tiny_model

import tailbite
from tailbite.checkpoint.folder import Checkpoint
from tailbite.checkpoint.placement import module_bytes
from tailbite.convert.source.driver import Driver
from tailbite.convert.source.model import Source

ROWS = torch.randint(3, 259, (4, 80), generator=torch.Generator().manual_seed(0))
BOTH = {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 128}


def write(folder, monkeypatch, **fields):
    spec = deepcopy(published_models.FAMILIES["gemma4"])
    text = spec["config"]["text_config"]
    text |= fields | {
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL] * 2,
        "head_dim": 64,
        "global_head_dim": 128,
    }
    text |= {"attention_k_eq_v": False, "use_double_wide_mlp": True, "vocab_size_per_layer_input": text["vocab_size"]}
    spec["config"]["vision_config"]["use_clipped_linears"] = True

    def draw(name, initial, text, draw=published_models.draw):
        return draw(name, initial, text) if initial.dim() else initial  # the clipping's bounds stay infinite

    monkeypatch.setattr(published_models, "draw", draw)
    monkeypatch.setitem(published_models.FAMILIES, "small", spec)
    return published_models.write("small", folder)


@pytest.mark.parametrize("fields", [BOTH, *({name: value} for name, value in BOTH.items())], ids=str)
def test_blocks_run_apart_as_they_do_together_in_both_directions(tmp_path, monkeypatch, fields):
    source = Source(Checkpoint(write(tmp_path, monkeypatch, **fields)), torch.device("cpu"))
    driver, model, (rows, others) = Driver(source), tailbite.load(tmp_path, device="cpu"), ROWS.split(2)
    first = []

    def track(_, args):
        first.append(args[0].detach().requires_grad_())
        return first[0], *args[1:]

    model.get_submodule(source.block_paths[0]).register_forward_pre_hook(track)
    with torch.enable_grad():
        (expected := model(rows).logits).square().sum().backward()
    with source.loaded(source.text_names()), torch.no_grad():
        states = [driver.embed(rows)]
        driver.embed(others)  # a later batch of the same shape leaves the earlier one's inputs alone
        for index in range(4):
            states.append(driver.block(index, states[-1], rows))
        assert states[-1].shape[-1] == source.state_width
        with torch.enable_grad():
            (found := driver.logits(states[-1].requires_grad_())).square().sum().backward()
        gradient = states.pop().grad
        for index in reversed(range(4)):
            gradient = driver.backward(index, states[index], rows, gradient)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert (source.shared_keys.hidden(gradient) - first[0].grad).norm() < 1e-4 * first[0].grad.norm()


@pytest.mark.filterwarnings("ignore:tailbite will run", "ignore:these tensors have no place")
def test_it_converts_as_it_is_published(tmp_path, monkeypatch, device):
    file = write(tmp_path / "source", monkeypatch, **BOTH) / "model.safetensors"
    tensors = load_file(file)
    spare = {name.replace("layers.1.", "layers.3."): x.clone() for name, x in tensors.items() if ".k_proj." in name}
    assert spare.keys() - tensors.keys()  # the published files keep layers that shared keys make needless
    save_file(spare | tensors, file, {"format": "pt"})
    options = {"bits": 8, "head_bits": 8, "effort": "best", "device": device}
    with pytest.raises(tailbite.InputError, match="leave out --embed-bits"):
        tailbite.quantize(file.parent, tmp_path / "out", embed_bits=8, **options)
    report = tailbite.quantize(file.parent, tmp_path / "out", **options)
    expected, found = (tailbite.load(each, device="cpu")(ROWS).logits for each in (file.parent, report.folder))
    assert (found - expected).norm() < 0.04 * expected.norm() and report.held_out.kl < 0.005
    assert "ExLlamaV3 cannot run it" in (report.folder / "README.md").read_text()

    model, tokens = tailbite.load(report.folder, device=device), ROWS.to(device)
    next(tailbite.generate(model, tokens[:1, :8], max_new_tokens=1))
    tables = model.get_decoder().embed_tokens, model.get_decoder().embed_tokens_per_layer
    assert {module_bytes(each) // (each.num_embeddings * each.embedding_dim) for each in tables} == {2}
    assert_agrees(model, (3, 41), chunk=17, limit=3e-3 if device.type == "cpu" else 0.03)
    cache = tailbite.KVCache(model, bits=8)
    next(tailbite.generate(model, tokens[:, :60], cache=cache, max_new_tokens=1))
    last = model(tokens[:, 60:], past_key_values=cache, logits_to_keep=2).logits.float().cpu()
    assert (last - found[:, -2:]).norm() < 0.03 * found[:, -2:].norm()


@pytest.mark.parametrize("field", BOTH)
def test_another_family_with_such_blocks_is_refused(tmp_path, field):
    with pytest.raises(tailbite.UnsupportedError, match=field):
        Source(Checkpoint(write_tiny_model(tmp_path, **{field: 1})), torch.device("cpu"))
