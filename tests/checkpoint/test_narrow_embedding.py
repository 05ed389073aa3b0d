"""A 16-bit embedding in an fp32 model, against the same checkpoint with that table stored in fp32."""

import copy
import pickle
import shutil

import pytest
import torch
from exl3_checkpoints import edit_config, edit_tensors, remove_layer, write_exl3
from fused_models import fused_logits, runner_for
from safetensors.torch import load_file
from torch import nn

import tailbite
from tailbite.checkpoint.folder import Checkpoint
from tailbite.checkpoint.loading import weight_bytes
from tailbite.checkpoint.placement import module_bytes

KEY = "model.embed_tokens.weight"
TOKENS = torch.arange(3, 243, 20)[None]


def write(root, architecture, dtype=torch.bfloat16, *, tied=False):
    narrow, wide = root / "narrow", root / "wide"
    write_exl3(narrow, architecture)
    edit_tensors(narrow, lambda tensors: tensors.update({KEY: tensors[KEY].to(dtype)}))
    if tied:
        edit_tensors(narrow, lambda tensors: remove_layer(tensors, "lm_head"))
        edit_config(narrow, tie_word_embeddings=True)
    edit_tensors(shutil.copytree(narrow, wide), lambda tensors: tensors.update({KEY: tensors[KEY].float()}))
    return narrow, wide


def load(folders):
    return [tailbite.load(folder, device="cpu") for folder in folders]


def saved_bytes(model, twin):
    return module_bytes(twin) - module_bytes(model)


def assert_same(model, twin):
    assert model.dtype == twin.dtype
    assert torch.equal(model(TOKENS).logits, twin(TOKENS).logits)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return write(tmp_path_factory.mktemp("gemma"), "gemma3_text")  # whose rows are scaled


@pytest.mark.parametrize(
    ("architecture", "dtype"), [("llama", torch.float16), ("gemma3_text", torch.bfloat16), ("cohere", torch.bfloat16)]
)
def test_running_keeps_the_table_narrow_and_gives_the_same_bits(tmp_path, architecture, dtype):
    folders = write(tmp_path, architecture, dtype)
    model, twin = load(folders)
    assert_same(model.to("cpu").float().eval(), twin)
    answers = [torch.cat([*tailbite.generate(each, TOKENS, max_new_tokens=4, temperature=0)]) for each in (model, twin)]
    assert torch.equal(*answers)
    assert torch.equal(*(each.generate(TOKENS, max_new_tokens=2, do_sample=False) for each in (model, twin)))
    planned = [weight_bytes(Checkpoint(folder), torch.float32) for folder in folders]
    assert saved_bytes(model, twin) == planned[1] - planned[0] == twin.get_input_embeddings().weight.nbytes // 2


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_narrow_and_its_own(folders, clone):
    model, twin = load(folders)
    copied = clone(model)
    assert saved_bytes(copied, twin) == saved_bytes(model, twin) > 0
    assert_same(copied, twin)
    copied.get_input_embeddings().weight.zero_()
    assert_same(model, twin)


def third(model):
    return {name: tensor / 3 if name == KEY else tensor for name, tensor in model.state_dict().items()}


CHANGES = {
    "in place": lambda model, _: model.get_input_embeddings().weight.div_(3),
    "through the state": lambda model, _: model.state_dict()[KEY].div_(3),
    "assigned": lambda model, state: setattr(model.get_input_embeddings(), "weight", nn.Parameter(state[KEY])),
    "loaded": lambda model, state: model.load_state_dict(state),
    "cast": lambda model, _: model.half(),
    "shared": lambda model, _: model.share_memory(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_gives_the_models_own_module_back(folders, change):
    model, twin = load(folders)
    state = third(twin)
    for each in model, twin:
        CHANGES[change](each, state)
    own, wanted = model.get_input_embeddings(), twin.get_input_embeddings()
    assert type(own) is type(wanted)
    assert (vars(own).keys(), own.weight.is_shared()) == (vars(wanted).keys(), wanted.weight.is_shared())
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert_same(model, twin)


def test_a_replayed_step_follows_a_change(folders):
    models = load(folders)
    runners = [runner_for(model, 1) for model in models]
    before = [fused_logits(runner, [8], 4) for runner in runners]
    assert runners[0].captures
    assert saved_bytes(*models)
    with torch.inference_mode():
        weights = [model.get_input_embeddings().weight for model in models]
    for weight in weights:
        weight.neg_()
    assert torch.equal(*before)
    assert torch.equal(*(fused_logits(runner, [8], 4) for runner in runners))


def test_it_is_saved_as_an_fp32_table_would_be(folders, tmp_path):
    for name, model in zip("ab", load(folders), strict=True):
        model.save_pretrained(tmp_path / name)
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in "ab"), rtol=0, atol=0)


def test_a_table_that_is_the_head_too_is_widened_once(tmp_path):
    folders = write(tmp_path, "llama", tied=True)
    model, twin = load(folders)
    assert_same(model, twin)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert len({weight_bytes(Checkpoint(folder), torch.float32) for folder in folders}) == 1


def test_a_model_with_no_other_parameter_still_knows_its_type(tmp_path):
    assert_same(*load(write(tmp_path, "olmo")))
