"""Families with latent attention, against transformers' own code and cache."""

import pytest
import torch
from fused_models import TOKENS, assert_agrees, fused_logits, packed, placed, runner_for
from safetensors.torch import load_file
from tiny_models import tiny_model

import tailbite
from tailbite import Engine, KVCache
from tailbite.attention import latent
from tailbite.layers import indexed
from tailbite.memory.sequence import Chunk
from tailbite.memory.step import Shape

LATENT = {"q_lora_rank": 64, "kv_lora_rank": 128, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 128}
LATENT |= {"head_dim": 64, "num_attention_heads": 3, "num_key_value_heads": 3, "hidden_size": 192}
DENSE = {**LATENT, "mlp_layer_types": ["dense"] * 2}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "mscale": 1.0, "mscale_all_dim": 1.0}
YARN |= {"original_max_position_embeddings": 512}
ODD = {"kv_lora_rank": 40, "qk_nope_head_dim": 24, "qk_rope_head_dim": 16, "head_dim": 16, "v_head_dim": 32}
INDEXER = {"index_topk": 24, "index_head_dim": 96, "index_n_heads": 32, "num_hidden_layers": 3}
INDEXER |= {"indexer_types": ["full", "shared", "full"], "mlp_layer_types": ["dense"] * 3}
CASES = {
    "flash": ("glm4_moe_lite", DENSE),
    "v3": ("deepseek_v3", {**LATENT, **ODD, "rope_parameters": YARN, "attention_bias": True}),
    "whole queries": ("youtu", {**LATENT, "q_lora_rank": None, "rope_interleave": False}),
    "indexed": ("glm_moe_dsa", {**LATENT, **INDEXER}),
}
GREEDY = {"temperature": 0, "stop_tokens": ()}


def tiny(case, **overrides):
    return tiny_model(CASES[case][0], **CASES[case][1] | overrides)


def errors(found, expected):
    return (found.float().cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)


def expand(monkeypatch, always):
    monkeypatch.setattr(latent.Expansion, "is_worth_expanding", lambda *_: always)


@pytest.mark.parametrize("expanded", [False, True])
@pytest.mark.parametrize("case", list(CASES)[:3])
def test_prompts_in_chunks_beside_answers_give_transformers_logits(device, monkeypatch, case, expanded):
    expand(monkeypatch, expanded)
    assert_agrees(placed(tiny(case), device), (3, 90, 41), 3, chunk=37, limit=2e-5 if device.type == "cpu" else None)


@pytest.mark.parametrize("rates", [(4,), (4, 3, 5)])
def test_packed_layers_with_a_packed_expansion(device, rates):
    model = packed(tiny("flash"), device, rates)
    assert_agrees(model, (3, 41), 3, chunk=17, limit=3e-3 if device.type == "cpu" else None)


def test_past_its_top_k_a_model_attends_to_the_tokens_that_its_indexer_picks(monkeypatch):
    monkeypatch.setattr(indexed, "_SCRATCH_NUMBERS", 40_000)  # several spans of rows
    model = tiny("indexed")
    assert_agrees(model, (3, 90, 22), 4, chunk=37, limit=2e-5)
    seeing_all = tiny("indexed", index_topk=400)
    assert_agrees(seeing_all, (3, 90), 2, chunk=37, limit=2e-5)
    assert errors(seeing_all(TOKENS[:1, :90]).logits, model(TOKENS[:1, :90]).logits)[0, -1] > 0.1


def test_16_bits_mostly_leave_an_indexers_picks(device):
    model, expected = tiny("indexed"), tiny("indexed")(TOKENS[:2, :74]).logits
    model.to(device, torch.float16).model.layers[0].self_attn.indexer.weights_proj.float()  # as it is loaded
    found = fused_logits(runner_for(model, 2), (50, 50), 24, chunk=17)
    assert errors(found, expected[:, 49:]).median() < 1e-2


@pytest.mark.parametrize("case", ["flash", "indexed"])
@pytest.mark.parametrize(
    ("bits", "limit"),
    [(2, 0.6), (3, 0.3), (4, 0.15), (5, 0.08), (6, 0.04), (7, 0.02), (8, 0.01), ("fp8", 0.06), (16, 2e-5)],
)
@torch.no_grad()
def test_a_models_own_code_on_a_cache_of_any_width_with_padding_and_a_rollback(device, case, bits, limit):
    model = tiny(case, index_topk=90) if case == "indexed" else tiny(case)
    text, mask = TOKENS[:2, :100], torch.arange(100) >= torch.tensor([[0], [70]])
    expected = [model(row[own][None]).logits[0] for row, own in zip(text, mask, strict=True)]
    model, text, mask = placed(model, device), text.to(device), mask.to(device)
    cache = KVCache(model, bits=bits)

    def run(ids):
        return model(ids, attention_mask=mask[:, : cache.get_seq_length() + ids.shape[1]], past_key_values=cache).logits

    found = [run(text[:, :80]), run(torch.cat([text[:, 80:82], text[:, :5]], 1))[:, :2]]
    cache.crop(-5)
    found = torch.cat([*found, *map(run, text[:, 82:].split([1, 15, 1, 1], 1))], 1)
    for row, own, wanted in zip(found, mask, expected, strict=True):
        assert errors(row[own], wanted)[-8:].median() < limit + (0.01 if device.type == "cuda" else 0)


@pytest.mark.parametrize("bits", [3, "fp8"])
def test_all_routes_read_the_same_rounded_and_exact_tokens(device, monkeypatch, bits):
    """With one layer, no difference between the routes can move a latent to another code."""
    one = {"num_hidden_layers": 1, "mlp_layer_types": ["dense"], "indexer_types": ["full"]}
    model, prompts = placed(tiny("indexed", **one, index_topk=400), device), (150, 40, 77)
    attention = model.model.layers[0].self_attn
    attention.kv_a_layernorm.weight /= 256  # as small as in trained models, and below the range of FP8
    attention.kv_b_proj.weight *= 256
    exact = fused_logits(runner_for(model, 3), prompts, 2)
    expand(monkeypatch, False)
    absorbed = fused_logits(runner_for(model, 3, bits), prompts, 2, chunk=50)
    assert 1e-3 < errors(absorbed, exact).max() < (0.06 if bits == "fp8" else 0.3)
    expand(monkeypatch, True)
    monkeypatch.setattr(latent, "_EXPANDED_BYTES", 900_000)  # a head or two at a time
    monkeypatch.setattr(latent, "_READ_TOKENS", 100)
    limit = 1e-4 if device.type == "cpu" else 1e-2
    assert errors(fused_logits(runner_for(model, 3, bits), prompts, 2, chunk=50), absorbed).max() < limit
    model.config.index_topk = 80  # which the first request passes, and so takes the others along
    assert errors(fused_logits(runner_for(model, 3, bits), prompts, 2, chunk=20)[1:], absorbed[1:]).max() < limit


@pytest.mark.parametrize(("case", "expanded"), [("flash", False), ("flash", True), ("indexed", False)])
@torch.inference_mode()
def test_a_step_with_idle_rows_gives_the_same(device, monkeypatch, case, expanded):
    """As a captured step has them."""
    expand(monkeypatch, expanded)
    model, found = placed(tiny(case), device), []
    for shape in None, Shape(32, 8, 4, 3, 32, 9, 8):
        runner = runner_for(model, 2, 8)
        fused_logits(runner, (70, 50), 0)
        first, second = sequences = list(runner.memory._seated.values())
        chunks = [Chunk(first, 70, [5], 1, 71), Chunk(second, 50, list(range(3, 23)), 1, 70)]
        runner.memory.extend(sequences, [71, 70])
        step = runner.memory.describe(chunks, shape or Shape.fitting(chunks)).on(device)
        found.append(runner.decoder(runner.decoder.inputs(step), step, runner.memory.pools.layers).float().cpu())
    assert found[1].isfinite().all() and errors(found[1][:2], found[0]).max() < (1e-4 if device.type == "cpu" else 1e-2)


@pytest.mark.parametrize("case", ["flash", "indexed"])
def test_an_engine_reuses_prefixes(case):
    model, text = tiny(case), TOKENS[0, :110].tolist()
    with Engine(model, cache_bits=16, cache_tokens=1024, max_batch=2) as engine:
        assert engine.is_fused
        engine.generate([text[:100]], max_new_tokens=1, **GREEDY)
        answers = engine.generate([text, text[:80]], max_new_tokens=4, **GREEDY)
    for answer, length in zip(answers, (110, 80), strict=True):
        expected = model.generate(TOKENS[:1, :length], max_new_tokens=4, min_new_tokens=4, do_sample=False)
        assert answer.cached_tokens >= 64 and answer.tokens == expected[0, length:].tolist()


def test_a_latent_takes_the_wider_of_two_widths_and_its_key_is_not_rounded():
    for bits, width in ((3, 5), 5), ((6, 2), 6), (("fp8", 4), "fp8"):
        assert {layer.bits for layer in KVCache(tiny("flash"), bits=bits).batch.memory.pools.paged} == {(16, width)}


def test_the_fused_route_gives_exllamav3s_logits(shared, device):
    folder = shared / "golden/families/glm4_moe_lite"
    golden, model = load_file(f"{folder}-logits.safetensors"), tailbite.load(folder, device=device)
    runner, tokens = runner_for(model, 1), golden["input_ids"][0].tolist()
    (sequence,), found = runner.memory.open(1), []
    with torch.inference_mode():
        for piece in [tokens[:-8], *([token] for token in tokens[-8:])]:
            runner.memory.extend([sequence], [sequence.length + len(piece)])
            chunk = Chunk(sequence, sequence.length, piece, len(piece), len(tokens))
            found.append(runner.forward([chunk], None).clone())
            runner.memory.commit([sequence], [len(piece)])
    assert errors(torch.cat(found), golden["logits"][0].float()).quantile(0.97) < 0.01
