import logging
import re
import shutil
import sys
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from exl3_checkpoints import edit_config, edit_tensors, pack, relative_error, remove_layer, write_exl3
from safetensors.torch import load_file
from tiny_models import write_tiny_model

import tailbite
from tailbite import vllm_plugin
from tailbite.errors import InputError, UnsupportedError
from tailbite.vllm_plugin.survey import survey


def test_unknown_release_warns_and_stops_nothing(monkeypatch, caplog):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    register = EntryPoint("tailbite", project["entry-points"]["vllm.general_plugins"]["tailbite"], "").load()
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="9.0.0"))
    with caplog.at_level(logging.WARNING):
        register.__wrapped__()
    assert "tested with vLLM 0.36.0, not 9.0.0" in caplog.messages[0]
    assert "EXL3 weights are not available" in caplog.messages[1]


def test_the_release_of_the_integration_tests_gives_no_warning(monkeypatch, caplog):
    (release,) = re.findall(r"=vllm==(\S+)", (Path(__file__).parents[2] / "integration/run").read_text())
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=release))
    with caplog.at_level(logging.WARNING):
        vllm_plugin.register.__wrapped__()
    assert "is tested with" not in caplog.text


def test_survey_tells_what_vllm_can_load_itself(tmp_path):
    write_exl3(tmp_path, "phi3", intermediate_size=160, tie_word_embeddings=True)
    first, keys = survey(str(tmp_path)), [f"model.layers.{i}.mlp.down_proj" for i in range(2)]
    assert (first.plain, first.fused) == ({"model.embed_tokens"}, ["gate_up_proj", "qkv_proj"])
    assert first.head.key == "lm_head"

    def unpack(tensors):
        for key in (*keys, "lm_head"):
            remove_layer(tensors, key)
        tensors.update({f"{keys[0]}.weight": torch.zeros(128, 160), f"{keys[1]}.weight": torch.zeros(128, 256)})

    edit_tensors(tmp_path, unpack)
    second = survey(str(tmp_path))
    assert (second.plain, second.head) == ({"model.embed_tokens", keys[0]}, None)
    assert second.digest != first.digest


def test_survey_refuses_what_would_go_wrong_in_silence(tmp_path):
    with pytest.raises(InputError, match="has no EXL3 tensors"):
        survey(str(write_tiny_model(tmp_path / "plain")))
    write_exl3(tmp_path, intermediate_size=256)

    def cut(tensors, key="model.layers.0.mlp.up_proj"):
        remove_layer(tensors, key)
        tensors.update(pack(f"{key}.slice.0", 128, 128)[0] | pack(f"{key}.slice.1", 128, 128)[0])

    edit_tensors(tmp_path, cut)
    with pytest.raises(UnsupportedError, match="is a slice of a layer"):
        survey(str(tmp_path))
    edit_tensors(tmp_path, lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(InputError, match=r"model\.norm\.weight is missing"):
        survey(str(tmp_path))


def test_survey_refuses_latent_attention_whose_rope_turns_halves(shared, tmp_path):
    for file in (shared / "golden/families/glm4_moe_lite").iterdir():
        shutil.copyfile(file, tmp_path / file.name)
    assert survey(str(tmp_path)).indexer_interleaves is None
    edit_config(tmp_path, rope_interleave=False)
    with pytest.raises(UnsupportedError, match="vLLM ignores `rope_interleave: false`"):
        survey(str(tmp_path))


def test_survey_passes_on_the_habits_of_exllamav3(shared):
    laguna, minimax = (survey(str(shared / "golden/families" / name)) for name in ("laguna", "minimax_m2"))
    assert (laguna.mixtures.divisor, laguna.window, minimax.mixtures.divisor, minimax.window) == (128, 49, 1, None)
    router = "model.layers.0.block_sparse_moe.gate.weight"
    added = dict(minimax.rewriting([(router, torch.ones(1))]))
    assert added["model.layers.0.block_sparse_moe.e_score_correction_bias"].tolist() == [0] * 4 and router in added


def test_a_tower_is_decoded_and_its_parts_joined(shared):
    folder, stem = shared / "golden/families/qwen3_vl", "model.visual.blocks.0.attn.qkv"
    given = dict(survey(str(folder)).rewriting(load_file(folder / "model.safetensors").items()))
    assert not [name for name in given if "visual" in name and not name.endswith((".weight", ".bias"))]
    layer = tailbite.load(folder).get_submodule(stem)
    x = torch.randn(3, layer.in_features)
    assert relative_error(x @ given[f"{stem}.weight"].T + given[f"{stem}.bias"], layer(x)) < 2e-3


def test_what_vllm_reads_of_deepseek_v4_is_decoded_and_the_rest_stays_packed(shared):
    folder, stem = shared / "golden/families/deepseek_v4", "layers.1.attn"
    found = survey(str(folder))
    given = dict(found.rewriting(load_file(folder / "model.safetensors").items()))
    packed = {name[len(stem) + 1 : -len(".trellis")] for name in given if re.match(rf"{stem}.*trellis", name)}
    assert packed == {"wq_a", "wq_b", "wkv", "wo_b", "indexer.wq_b"}
    assert found.head.key == "head" and found.mixtures.activation.late
    groups = tailbite.load(folder, device="cpu").model.layers[1].self_attn.o_a_proj
    x = torch.randn(3, 2, groups.in_features)
    weight = given[f"{stem}.wo_a.weight"].unflatten(0, (2, -1))
    assert relative_error(torch.einsum("tgi,goi->tgo", x, weight), groups(x)) < 2e-3


def test_deepseek_v4_may_have_its_draft_layer_beside_it(shared, tmp_path):
    for file in (shared / "golden/families/deepseek_v4").iterdir():
        shutil.copyfile(file, tmp_path / file.name)
    edit_tensors(tmp_path, lambda tensors: tensors.update(pack("mtp.0.ffn.experts.0.w1", 128, 128)[0]))
    assert survey(str(tmp_path)).mixtures.stems[False, 0] == "layers.0.ffn.experts"
