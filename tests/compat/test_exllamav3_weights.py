import pytest
import torch
from tiny_models import tiny_model, write_tiny_model

from tailbite.compat.exllamav3 import Config, Model, decode, quantize_tiles
from tailbite.errors import InputError, UnsupportedError

ATTENTION = "model.layers.0.self_attn."


def open_model(folder, architecture, **options):
    return Model.from_config(Config.from_directory(write_tiny_model(folder, architecture, **options)))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return open_model(tmp_path_factory.mktemp("model"), "qwen2", hidden_size=96, tie_word_embeddings=True)


@pytest.mark.parametrize(
    ("mcg", "mul1", "pattern"), [(False, False, 0xB110), (0xCBAC1FED, 0, 0x3ACD), (None, True, 0xB936)]
)
def test_flags_pick_the_codebook_by_truth_value(device, mcg, mul1, pattern):
    value = torch.empty(1, 1, dtype=torch.float16, device=device)
    decode(torch.tensor([[-1]], dtype=torch.int16, device=device), value, mcg, mul1)
    assert value.view(torch.int16).item() & 0xFFFF == pattern
    tiles = torch.randn(2, 256, device=device)
    values, states = quantize_tiles(tiles, {"K": 4, "mcg": mcg, "mul1": mul1})
    decoded = torch.empty_like(values)
    decode(states, decoded, mcg, mul1)
    assert torch.equal(decoded, values)
    assert (values - tiles).square().mean() < 0.008


def test_capture_convert_and_load_again(model, device):
    q, k = (model.find_module(f"{ATTENTION}{name}_proj") for name in "qk")
    assert k is model.find_module(f"{ATTENTION}k_proj")
    assert (k.in_features, k.out_features, k.qmap) == (128, 128, "block.attn.input")
    x, params = torch.randn(1, 300, 128).half(), {"capture": {}}
    x[0, 0, 0] = torch.nan
    for linear in (q, k):
        linear.load(device=str(device))
        before = linear.forward(linear.prepare_for_device(x, params), params)[0, 1:]
    assert params["capture"][k.qmap].hessian.sums[-1] == 299  # tokens
    original = k.inner.get_weight_tensor().clone()

    error, weight = k.convert_exl3(params["capture"][k.qmap], {"K": 4, "mul1": True}, return_weight_q=True)
    assert 0 < error < 0.006
    assert torch.equal(weight.half(), k.inner.get_weight_tensor())
    after = k.forward(x.to(device)[0, 1:], {})
    assert after.dtype == torch.float16
    assert (after - before).float().norm() < 0.08 * before.float().norm()
    k.unload()
    k.load(device=str(device))
    assert torch.equal(k.inner.get_weight_tensor(), original)


def test_fused_and_tied_weights_are_found(tmp_path):
    model, reference = open_model(tmp_path, "phi3", tie_word_embeddings=True), tiny_model("phi3")
    fused, embedding = reference.model.layers[0].self_attn.qkv_proj.weight, reference.model.embed_tokens.weight
    for key, wanted in [(f"{ATTENTION}v_proj", fused[192:]), ("lm_head", embedding)]:
        linear = model.find_module(key)
        linear.load(device="cpu")
        weight = linear.inner.get_weight_tensor()
        assert torch.equal(weight[:, : len(wanted)], wanted.T.half())
        assert not weight[:, len(wanted) :].any()


def test_misuse_is_named(model):
    linear, params = model.find_module("model.layers.1.mlp.up_proj"), {"capture": {}}
    with pytest.raises(KeyError):
        model.find_module("model.layers.2.mlp.up_proj")
    with pytest.raises(InputError, match="not loaded"):
        linear.forward(torch.zeros(1, 128).half(), params)
    linear.load(device="cpu")
    with pytest.raises(InputError, match="takes float16"):
        linear.forward(torch.zeros(1, 96).half(), params)
    assert linear.forward(torch.zeros(1, 128).half(), params).dtype == torch.float32
    with pytest.raises(InputError, match="both set"):
        linear.convert_exl3(params["capture"][linear.qmap], {"K": 4, "mcg": True, "mul1": True})
    with pytest.raises(UnsupportedError, match="output scales"):
        linear.convert_exl3(params["capture"][linear.qmap], {"K": 4, "apply_out_scales": False})
