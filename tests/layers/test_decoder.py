"""The fused block against the model's own code."""

import copy
import logging
from dataclasses import replace

import pytest
import torch
from cuda_emulator import H100, emulate
from tiny_models import ARCHITECTURES, VOCABULARY, tiny_model
from torch import nn
from torch.nn import functional
from trellis_cases import random_layer

import tailbite
from tailbite.bench.shapes import random_model
from tailbite.engine.generate import decoder_for
from tailbite.families.traced.tracer import wiring_of
from tailbite.hosted import own_code as plain
from tailbite.layers import decoder
from tailbite.layers import linear as stages
from tailbite.layers.split_linear import JoinedLinear
from tailbite.rowwise import kernels as rowwise
from tailbite.rowwise.reference import ACTIVATIONS, Norm
from tailbite.runtime.nvrtc import compile_program

TOKENS = torch.randint(3, VOCABULARY, (6, 400), generator=torch.Generator().manual_seed(0))
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "rope_theta": 1e4}
SOFT_CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "_attn_implementation": "eager"}
FUSED = {
    **{name: (name, {}) for name in ARCHITECTURES},
    "window": ("mistral", {"sliding_window": 9}),
    "gemma3 window": ("gemma3_text", {"sliding_window": 9}),
    "soft caps": ("gemma2", SOFT_CAPS),
    "partial rotary": ("phi3", {"partial_rotary_factor": 0.5}),
    "long rope": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 20}),
    "no positions": ("smollm3", {"no_rope_layers": [1, 0]}),
    "layer norms": ("stablelm", {}),
    "other activation": ("llama", {"hidden_act": "gelu", "mlp_bias": True, "attention_bias": True}),
    "mlp without a gate": ("arcee", {}),
}  # fmt: skip
PLAIN = {
    "scaled residuals": ("granite", {"residual_multiplier": 0.999}),
    "scaled logits": ("granite", {"logits_scaling": 1.001}),
    "clipped keys": ("olmo", {"clip_qkv": 50.0}),
    "norms across heads": ("olmo2", {}),
    "interleaved rotary": ("glm4", {}),
    "parallel halves": ("cohere", {}),
    "queries scaled far on": ("ministral3", {"max_position_embeddings": 1 << 18}),
    "other names": ("gpt2", {}),
}


def packed(model, device, rates=(4,), codebook="mul1"):
    """The linear layers become random packed ones, whose rates go round `rates`."""
    linears = [(path, module) for path, module in model.named_modules() if isinstance(module, nn.Linear)]
    for i, (path, old) in enumerate(linears):
        widths = [128, 64, 64] if path.endswith("qkv_proj") else [old.out_features]
        bits = rates[i % len(rates)]
        parts = [random_layer(old.in_features, n, bits, codebook, old.bias is not None) for n in widths]
        model.set_submodule(path, JoinedLinear(parts, old.in_features, old.out_features) if parts[1:] else parts[0])
    return placed(model.eval(), device)


def placed(model, device):
    return model.to(device, torch.float16) if device.type == "cuda" else model


def logits_of(runner, tokens, prompt, mask=None):
    tokens = tokens.to(runner.device)
    found = [runner.prefill(tokens[:, :prompt], mask)]
    for column in tokens[:, prompt:].T:
        found.append(runner.step(column).clone())
        runner.commit()
    return torch.stack(found).float()


@torch.inference_mode()
def assert_agrees(model, batch=2, prompt=20, steps=4, mask=None, bits=16, limit=None):
    """With 16 bits the other side has transformers' own cache too."""
    tokens = TOKENS[:batch, : prompt + steps]
    fused = decoder_for(model, tailbite.KVCache(model, bits=bits), steps)
    assert isinstance(fused, decoder.FusedDecoder)
    actual = logits_of(fused, tokens, prompt, mask)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain, "CHUNK_ROWS", {"cpu": 1 << 20, "cuda": 1 << 20})
        cache = None if bits == 16 else tailbite.KVCache(model, bits=bits)
        expected = logits_of(plain.PlainDecoder(model, cache), tokens, prompt, mask)
    limit = limit or {torch.float32: 1e-3, torch.float16: 1e-2}[model.dtype]
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < limit, f"step {int(errors.amax(1).argmax())}"
    return fused


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(plain, "CHUNK_ROWS", {"cpu": 16, "cuda": 16})
    monkeypatch.setattr(decoder, "_RESERVED_STEPS", 25)
    monkeypatch.setattr(decoder, "_TABLED_STEPS", 7)


@pytest.mark.parametrize("bits", [16, 8])
def test_steps_cross_pages_while_the_cache_grows(device, bits, monkeypatch):
    monkeypatch.setattr(decoder, "_RESERVED_STEPS", 25)
    monkeypatch.setattr(decoder, "_TABLED_STEPS", 7)
    layouts, real = set(), decoder.FusedDecoder.commit
    monkeypatch.setattr(decoder.FusedDecoder, "commit", lambda self: (layouts.add(self._core.layout), real(self)))
    model = packed(tiny_model(), device)
    fused = assert_agrees(model, prompt=20, steps=120, bits=bits, limit=2e-2 if bits == 8 else None)
    assert 3 <= len(layouts) <= 5
    assert fused.replayer.captured


@pytest.mark.parametrize("case", FUSED)
def test_usual_blocks_are_fused(case, device, small_pieces):
    architecture, fields = FUSED[case]
    assert_agrees(packed(tiny_model(architecture, **fields), device), prompt=24)


@pytest.mark.parametrize("architecture", ["qwen2", "gemma3_text", "phi3"])
def test_plain_weights_are_fused(architecture, device):
    assert_agrees(placed(tiny_model(architecture), device), limit=1e-5 if device.type == "cpu" else None)


@pytest.mark.parametrize("rates", [(4, 6, 6), (4, 4, 6), (4, 6)])
def test_rates_may_differ_inside_a_group(rates, device):
    assert_agrees(packed(tiny_model("qwen2"), device, rates))


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_many_rows(architecture, device):
    assert_agrees(packed(tiny_model(architecture), device), batch=6, prompt=30)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_bf16_is_as_near_to_fp32_as_in_the_models_own_code(architecture, device):
    """Rounding to bf16 moves a few rows' logits by several percent on either path, so each is held against fp32."""
    model, tokens = packed(tiny_model(architecture), torch.device("cpu")).bfloat16(), TOKENS[:6, :34]
    exact, model = copy.deepcopy(model).float(), model.to(device)
    runners = decoder_for(model, tailbite.KVCache(model, bits=16), 4), plain.PlainDecoder(model, None)
    with torch.inference_mode():
        expected = logits_of(plain.PlainDecoder(exact, None), tokens, 30)
        fused, own = ((logits_of(runner, tokens, 30).cpu() - expected).norm(dim=-1) for runner in runners)
    assert fused.median() < 1.25 * own.median() and fused.max() < 3 * own.max()


def test_padding_may_fill_whole_chunks(device, small_pieces):
    mask = torch.arange(30) >= torch.tensor([0, 29, 12])[:, None]
    assert_agrees(packed(tiny_model(), device), batch=3, prompt=30, mask=mask)


@pytest.mark.parametrize(("architecture", "packs"), [("qwen3_moe", True), ("qwen3_moe", False)])
def test_mixtures(architecture, packs, device):
    model = tiny_model(architecture)
    model = random_model(model.config, device) if packs else placed(model, device)
    if not packs:
        model.config._experts_implementation = "eager"  # it asks the card which experts are in use
    fused = assert_agrees(model)
    assert device.type == "cpu" or bool(fused.replayer.captured) == packs


def test_the_gpu_stages_in_the_emulator(monkeypatch):
    model = packed(tiny_model("gemma3_text", num_hidden_layers=1), torch.device("cpu")).half()
    emulate(monkeypatch, replace(H100, processors=3))
    monkeypatch.setattr(stages, "on_gpu", lambda tensor: True)
    monkeypatch.setattr(stages, "FUSED_ROWS", 1)
    assert_agrees(model, batch=1, prompt=3, steps=1)


@pytest.mark.parametrize(("dtype", "width"), [(torch.float16, 72), (torch.bfloat16, 8200)])
def test_the_norm_and_the_gate_alone(dtype, width, device, monkeypatch):
    if device.type == "cpu":
        emulate(monkeypatch, H100)
    x, weight, residual = torch.randn(3, 2, 2 * width, device=device).to(dtype)[..., :width]
    weight, residual, close = weight[0], residual.contiguous(), {"rtol": torch.finfo(dtype).eps, "atol": 1e-4}
    expected = functional.rms_norm(x.double(), [width], weight.double() + 1, 0.5) + residual
    torch.testing.assert_close(rowwise.rms_norm(x, Norm(weight, 0.5, 1.0), residual).double(), expected, **close)
    name = "silu" if dtype == torch.bfloat16 else "gelu_tanh"
    expected = ACTIVATIONS[name](x.double()) * residual
    torch.testing.assert_close(rowwise.gate(x, residual, name).double(), expected, **close)


@pytest.mark.parametrize(("dtype", "width"), [(torch.float16, 8), (torch.bfloat16, 70000)])
def test_the_greedy_choice(dtype, width, device, monkeypatch):
    if device.type == "cpu":
        emulate(monkeypatch, H100)
    x = torch.randn(5, width, device=device).to(dtype)
    x[0] -= 9
    x[1, [3, 5, -1]], x[2, -2], x[3], x[4, -1] = 8, torch.nan, -torch.inf, torch.inf
    torch.testing.assert_close(rowwise.largest(x), tuple(x.max(-1)), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("capability", "dtype", "activation"), [((8, 0), torch.float16, "gelu_tanh"), ((9, 0), torch.bfloat16, "silu")]
)
def test_the_kernels_compile(capability, dtype, activation):
    pytest.importorskip("cuda.bindings")
    assert compile_program(rowwise.kernel("gate", dtype, activation, False).program, capability)


def greedy(model, ids, **options):
    return torch.stack(
        list(tailbite.generate(model, ids, temperature=0, max_new_tokens=4, stop_tokens=(), **options)), 1
    )


@pytest.mark.parametrize("case", PLAIN)
def test_other_blocks_run_through_their_own_code(case, small_pieces, caplog):
    architecture, fields = PLAIN[case]
    model, prompt = tiny_model(architecture, **fields), TOKENS[:2, :20]
    expected = model.generate(prompt, do_sample=False, max_new_tokens=4, eos_token_id=None)[:, 20:]
    with caplog.at_level(logging.INFO, "tailbite"):
        assert torch.equal(greedy(model, prompt), expected)
    assert wiring_of(model) is None and "is not fused" in caplog.text


def test_changes_to_a_model_are_noticed():
    model, seen = tiny_model("granite"), []
    tailbite.KVCache(model)
    assert wiring_of(model) is wiring_of(model) is not None
    hook = model.model.layers[0].mlp.register_forward_hook(lambda *arguments: seen.append(1))
    greedy(model, TOKENS[:1, :5])
    hook.remove()
    assert len(seen) == 4 and wiring_of(model)
    model.model.layers[1].residual_multiplier = 0.5
    assert wiring_of(model) is None


def test_two_loops_may_take_turns_and_batches_may_change(device):
    model = packed(tiny_model(), device)
    options = {"temperature": 0, "max_new_tokens": 8, "stop_tokens": ()}
    prompts = TOKENS[:2, :40:2], TOKENS[2:3, :24]
    alone = [torch.stack(list(tailbite.generate(model, prompt, **options))) for prompt in prompts]
    steps = list(zip(*(tailbite.generate(model, prompt, **options) for prompt in prompts), strict=True))
    cache = tailbite.KVCache(model, bits=16)
    for i, prompt in enumerate(prompts):
        cache.reset()
        assert torch.equal(torch.stack([step[i] for step in steps]), alone[i])
        assert torch.equal(torch.stack(list(tailbite.generate(model, prompt, cache=cache, **options))), alone[i])


def test_global_hooks_and_patched_classes_are_noticed(monkeypatch):
    model = packed(tiny_model(), torch.device("cpu"))
    assert_agrees(model)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert wiring_of(model) is None
    mlp = type(model.model.layers[0].mlp)
    monkeypatch.setattr(mlp, "forward", lambda self, x, usual=mlp.forward: 0.1 * usual(self, x))
    assert_agrees(model)


@torch.inference_mode()
def test_autocast_does_not_reach_the_fused_step(device):
    model = packed(tiny_model("stablelm"), device)  # its norms are its own modules
    expected = logits_of(decoder_for(model, tailbite.KVCache(model, bits=16), 2), TOKENS[:2, :22], 20)
    with torch.autocast(device.type, torch.bfloat16):
        actual = logits_of(decoder_for(model, tailbite.KVCache(model, bits=16), 2), TOKENS[:2, :22], 20)
    assert torch.equal(actual, expected)


def test_a_residual_of_any_width_is_added(device, monkeypatch):
    if device.type == "cpu":
        emulate(monkeypatch, replace(H100, processors=5))
        monkeypatch.setattr(stages, "on_gpu", lambda tensor: True)
    layer = random_layer(128, 130, 4, "mul1").to(device)
    x, residual = torch.randn(1, 128, device=device).half(), torch.randn(1, 130, device=device).half()
    (y,) = stages.Projection([layer])([x], residual)
    torch.testing.assert_close(y, layer(x) + residual, rtol=0, atol=8e-3)  # two fp16 steps at 4
