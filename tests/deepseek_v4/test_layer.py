"""The joined layer against the attention layers of a tiny random DeepseekV4 from transformers."""

import copy
import functools
from collections import namedtuple
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from transformers import DeepseekV4Config, DeepseekV4Model

from tailbite import CapacityError, InputError, UnsupportedError
from tailbite.deepseek_v4 import AttentionLayer, choose_entries

RATIOS, TOKENS, WIDTH = [0, 4, 128], 270, 64
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 65536, "beta_fast": 32, "beta_slow": 1}
ratios = pytest.mark.parametrize("ratio", RATIOS)
Recording = namedtuple("Recording", "module hidden out chosen")


@functools.cache
def recorded(entries_only):
    """For each ratio: the module, its input and output in one float32 pass, and its indexer's choice."""
    torch.manual_seed(0)
    config = DeepseekV4Config(
        vocab_size=256, hidden_size=WIDTH, num_hidden_layers=3, num_attention_heads=4, q_lora_rank=32, o_groups=2,
        o_lora_rank=32, index_n_heads=8, index_topk=16, moe_intermediate_size=16, n_routed_experts=2,
        num_experts_per_tok=1, hc_sinkhorn_iters=1, compress_ratios=RATIOS, rope_parameters=dict(YARN),
    )  # fmt: skip
    model, seen, choices = DeepseekV4Model(config).eval().requires_grad_(False), [], []
    for block in model.layers:
        for name, weight in block.self_attn.named_parameters():
            if "norm" in name:
                weight.uniform_(0.5, 1.5)
            else:
                weight.normal_(0, weight.shape[1] ** -0.5 if "proj" in name else 1)
        block.self_attn.sinks += 4  # as heavy as all the keys together, or it would not show
        block.self_attn.kv_norm.weight *= not entries_only

    def record(module, arguments, keywords, results):
        hidden = arguments[0] if arguments else keywords["hidden_states"]
        seen.append(Recording(module, hidden, results[0], choices.pop() if choices else None))

    with ExitStack() as hooks:
        for block in model.layers:
            # Deeper in a random model all tokens look alike, which would hide a wrong choice of keys.
            block.input_layernorm.register_forward_hook(lambda *call: torch.randn_like(call[2]))
            hooks.enter_context(block.self_attn.register_forward_hook(record, with_kwargs=True))
        indexer = model.layers[1].self_attn.compressor.indexer
        hooks.enter_context(indexer.register_forward_hook(lambda *call: choices.append(call[2])))
        model(torch.randint(256, (2, TOKENS)), use_cache=False)
    return dict(zip(RATIOS, seen, strict=True))


def prepared(ratio, device, dtype=torch.float32, entries_only=False):
    recording = recorded(entries_only)[ratio]
    return AttentionLayer(copy.deepcopy(recording.module).to(device, dtype)), recording.hidden.to(device, dtype)


def token_errors(out, expected):
    return (out.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp(min=1e-30)


@pytest.mark.parametrize(
    ("ratio", "dtype", "entries_only"),
    [
        *((r, torch.float32, False) for r in RATIOS),
        (4, torch.bfloat16, False),
        *((r, torch.float32, True) for r in (4, 128)),
    ],
)
def test_prefill_then_decode_follows_transformers(device, monkeypatch, ratio, dtype, entries_only):
    """One entry among 128 keys hardly shows. With `entries_only` the window's keys are 0, so it does."""
    recording, choices = recorded(entries_only)[ratio], []
    layer, hidden = prepared(ratio, device, dtype, entries_only)

    def choose(*arguments, **options):
        choices.append(choose_entries(*arguments, **options))
        return choices[-1]

    monkeypatch.setattr("tailbite.deepseek_v4.attention.choose_entries", choose)
    cache = layer.new_cache(2, TOKENS)
    out = torch.cat([layer(step, cache) for step in hidden.split([250] + [1] * (TOKENS - 250), 1)], 1)
    assert layer.ratio == ratio and cache.lengths == [TOKENS] * 2 and out.dtype == dtype
    errors = token_errors(out.cpu(), recording.out)
    if ratio == 4:  # FP8 may swap an entry at the cut for the next best, so choice and attention are judged apart
        chosen = torch.cat([choice.view(2, -1, 16) for choice in choices], 1).cpu()
        agreed = (chosen[..., None] == recording.chosen[..., None, :]).any(-1).sum(-1)
        assert agreed.min() >= 13 and (agreed == 16)[:, :250].sum() > 300 and (agreed == 16)[:, 250:].sum() > 10
        errors = errors[agreed == 16]
    assert errors.median() < 0.045 and errors.max() < 0.09  # FP8 keys are 2.7% off, in the scores and in the values


@ratios
def test_ragged_chunks_and_a_reused_sequence(device, ratio):
    layer, hidden = prepared(ratio, device)
    whole = layer(hidden, layer.new_cache(2, TOKENS))
    cache = layer.new_cache(3, TOKENS, chunk_tokens=65)  # a ring of 192, which the sequences go round
    layer(torch.randn(3, 133, WIDTH, device=device), cache)
    cache.reset(0)
    cache.reset(2)
    first = layer(torch.cat([hidden[0, :3], hidden[1, :200]]), cache, counts=list(np.array([3, 0, 200])))
    rest = layer(torch.cat([hidden[0, 3:], hidden[1, 200:]]), cache, counts=[TOKENS - 3, 0, TOKENS - 200])
    assert cache.lengths == [TOKENS, 133, TOKENS]
    out = torch.stack([torch.cat([first[:3], rest[: TOKENS - 3]]), torch.cat([first[3:], rest[TOKENS - 3 :]])])
    errors = token_errors(out, whole)
    assert errors.quantile(0.97) < 0.01
    assert ratio == 4 or errors.max() < 0.02  # only the indexer's choice can jump


def test_a_float16_model_keeps_some_projections_in_float32():
    """As from_pretrained loads it."""
    module, hidden, expected, _ = copy.deepcopy(recorded(False)[4])
    compressor, indexer = module.half().compressor, module.compressor.indexer
    for kept in compressor.kv_proj, compressor.gate_proj, indexer.kv_proj, indexer.gate_proj, indexer.scorer:
        kept.float()
    layer = AttentionLayer(module)
    out = layer(hidden[:1, :80].half(), layer.new_cache(1, 80))
    assert out.dtype == torch.float16 and token_errors(out, expected[:1, :80]).median() < 0.045


def test_a_copied_cache_goes_on_alone_and_autocast_changes_nothing():
    layer, hidden = prepared(4, "cpu")
    cache = layer.new_cache(2, 80)
    layer(hidden[:, :70], cache)
    fork = copy.deepcopy(cache)
    expected = layer(hidden[:, 70:80], cache)
    with torch.autocast("cpu"):
        assert torch.equal(layer(hidden[:, 70:80], fork), expected)


@pytest.mark.gpu
@ratios
def test_a_decode_step_replays_from_a_cuda_graph(ratio):
    layer, hidden = prepared(ratio, torch.device("cuda", 0))
    plain, cache = layer.new_cache(2, TOKENS), layer.new_cache(2, TOKENS)
    for each in plain, cache:
        layer(hidden[:, :249], each)
        layer(hidden[:, 249:250], each)
    token, graph = hidden[:, :1].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(token, cache)
    for step in hidden[:, 250:].split(1, 1):
        token.copy_(step)
        graph.replay()
        assert token_errors(out, layer(step, plain)).max() < 0.01
    assert cache.lengths == [TOKENS] * 2
    graph.replay()
    assert out.isnan().all()


def test_bad_input_leaves_the_cache_usable():
    (layer, hidden), other = prepared(4, "cpu"), prepared(0, "cpu")[0]
    cache = layer.new_cache(2, 8)
    with pytest.raises(CapacityError, match="9 tokens, but max_tokens is 8"):
        layer(hidden[:, :9], cache)
    with pytest.raises(CapacityError, match="GiB"):
        layer.new_cache(65536, 2**24)
    for message, call in {
        "hidden must have the shape": lambda: layer(hidden[:1, :4], cache),
        "hidden must have the dtype float32": lambda: layer(hidden[:, :4].half(), cache),
        "add up to 3": lambda: layer(hidden[0, :4], cache, counts=[1, 2]),
        "each of counts": lambda: layer(hidden[0, :4], cache, counts=[-1, 5]),
        "2 sequences": lambda: layer(hidden[0, :4], cache, counts=[4]),
        "of its own": lambda: other(hidden[:, :4], cache),
        "max_tokens": lambda: layer.new_cache(1, 2**24 + 1),
        "sequence must be": lambda: cache.reset(2),
        "DeepseekV4Attention": lambda: AttentionLayer(torch.nn.Linear(2, 2)),
    }.items():
        with pytest.raises(InputError, match=message):
            call()
    module = copy.deepcopy(recorded(False)[0][0])
    module.config.head_dim = 576
    with pytest.raises(UnsupportedError, match="head_dim"):
        AttentionLayer(module)
    assert layer(hidden[:, :0], cache).shape == (2, 0, WIDTH)
    assert torch.equal(layer(hidden[:, :8], cache), layer(hidden[:, :8], layer.new_cache(2, 8)))


def test_an_interrupted_sequence_is_refused_until_it_is_reset():
    def fail(*_):
        raise KeyboardInterrupt

    module, hidden, *_ = copy.deepcopy(recorded(False)[4])
    layer = AttentionLayer(module)
    cache = layer.new_cache(2, 16)
    with module.o_b_proj.register_forward_hook(fail), pytest.raises(KeyboardInterrupt):
        layer(hidden[0, :5], cache, counts=[5, 0])
    layer(hidden[1, :5], cache, counts=[0, 5])
    with pytest.raises(InputError, match="sequence 0: reset it"):
        layer(hidden[:, :1], cache)
    cache.reset(0)
    layer(hidden[:, :1], cache)
    assert cache.lengths == [1, 6]


def test_a_failure_between_pieces_interrupts_all_the_sequences_of_the_call():
    def fail_in_the_second_piece(*_):
        if max(cache.lengths) > 4:
            raise torch.OutOfMemoryError

    module, hidden, *_ = copy.deepcopy(recorded(False)[0])
    layer = AttentionLayer(module)
    cache = layer.new_cache(2, 16, chunk_tokens=4)
    with module.q_b_proj.register_forward_hook(fail_in_the_second_piece), pytest.raises(torch.OutOfMemoryError):
        layer(hidden[0, :8], cache, counts=[2, 6])
    for counts in [1, 0], [0, 1]:
        with pytest.raises(InputError, match="reset it"):
            layer(hidden[0, :1], cache, counts=counts)
