"""Whole engines, and the server, of vLLM's own wheel on a GPU."""

import functools
import multiprocessing
import os
import sys
import traceback

import checkpoints
import pytest
import torch
from exl3_checkpoints import edit_tensors
from oracle import differences, round_keys_and_values
from server import log_probabilities, serving
from tiny_models import write_tiny_model

import tailbite
from tailbite.vllm_plugin import CACHE_TYPES

GOLDEN = checkpoints.GOLDEN
ENGINE = {
    "dtype": "float16",
    "max_model_len": 1024,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 256,
    "kv_cache_memory_bytes": 1 << 27,
    "gpu_memory_utilization": 0.001,  # it only asks for so much to be free
    "compilation_config": {"cudagraph_capture_sizes": [1, 8]},
    "kernel_config": {"enable_jit_warmup": False, "enable_cutedsl_warmup": False},  # of kernels that no test uses
    "additional_config": {"gdn_prefill_backend": "triton"},  # the other one needs FlashInfer
}
PACKED = {"attention_backend": "TAILBITE", "kv_cache_dtype": "tailbite_4bit"}
TEXT_ONLY = {"language_model_only": True}
FAMILY_OPTIONS = {
    "gpt_oss": {"attention_backend": "TAILBITE"},  # FlashAttention's sinks need bf16
    "gemma3": TEXT_ONLY | {"dtype": "bfloat16"},  # vLLM refuses it in fp16
    "gemma4": TEXT_ONLY,  # this config.json and the next lack a field for vLLM's tower
    "gemma4_moe": TEXT_ONLY,
    "mistral3": TEXT_ONLY,  # its tiny tokenizer has no image tokens
}
NEW_TOKENS = 40
load = functools.partial(tailbite.load, dtype=torch.float16)
needs_golden = pytest.mark.skipif(not GOLDEN.is_dir(), reason="ExLlamaV3's checkpoints are not here")


@pytest.fixture(scope="module")
def start():
    """Imports vLLM once for all engines. That does not open the card, which a forked process could then not use."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    import vllm.v1.worker.gpu_worker  # noqa: F401
    from vllm import LLM
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda call: call()  # it would import vLLM again to look at each model's class
    return lambda folder, **options: LLM(str(folder), **ENGINE | options)


def forked(test):
    """An engine needs a process of its own, which ends without waiting for the engine's threads."""

    def child(**arguments):
        status = 1
        try:
            test(**arguments)
            status = 0
        except Exception:
            traceback.print_exc()
        finally:
            sys.stdout.flush(), sys.stderr.flush()
            os._exit(status)

    @functools.wraps(test)
    def parent(**arguments):
        process = multiprocessing.get_context("fork").Process(target=child, kwargs=arguments)
        process.start()
        process.join()
        assert process.exitcode == 0

    return parent


def errors(llm, model, prompts, allowed=None):
    """How far each new token's log-probability is from the model's, and each prompt's cached tokens."""
    from vllm import SamplingParams

    greedy = {"temperature": 0, "ignore_eos": True, "allowed_token_ids": allowed}
    settings = SamplingParams(max_tokens=NEW_TOKENS, detokenize=False, logprobs=0, **greedy)
    found, cached = [], []
    for result in llm.generate([{"prompt_token_ids": ids} for ids in prompts], settings, use_tqdm=False):
        output, model.config.cached_tokens = result.outputs[0], result.num_cached_tokens
        given = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]
        found.append(differences(model, result.prompt_token_ids, output.token_ids, given))
        cached.append(result.num_cached_tokens)
    found = torch.cat(found)
    print(f"log-probabilities differ by at most {found.max():.2g}, and {found.mean():.2g} on average; cached {cached}")
    return found, cached


def two_rounds(llm, model, longest=600):
    """Eight requests at once, in chunks; then one alone, which hits a prefix."""
    prompts = checkpoints.prompts(1, 2, 7, 16, 33, 40, 150, longest)
    first, _ = errors(llm, model, prompts)
    second, (cached,) = errors(llm, model, [prompts[-1]])
    return torch.cat([first, second]), cached


@needs_golden
@pytest.mark.parametrize(
    "cache", [[], ["--attention-backend=TAILBITE", "--kv-cache-dtype=tailbite_8bit"]], ids=["16", "8"]
)
@forked
def test_server_gives_the_log_probabilities_of_load_to_eight_at_once(tmp_path, cache):
    folder, (prefix,) = checkpoints.trained(tmp_path), checkpoints.prompts(70)
    prompts = [prefix + own for own in checkpoints.prompts(1, 2, 7, 16, 33, 40, 90, 300, seed=1)]
    with serving(folder, tmp_path, ENGINE | {"enable_prompt_tokens_details": True}, *cache) as client:
        model = load(folder)
        rounds = [log_probabilities(client, model, prompts) for _ in range(2)]
    print("log-probabilities differ by at most, with cached tokens:", rounds)
    assert max(worst for worst, _ in rounds) < 0.02
    assert min(rounds[1][1]) >= 64


@needs_golden
@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen3_moe", {}), ("qwen3_5", {}), ("qwen3_5_moe", PACKED | {"kv_cache_dtype": "tailbite_8bit"})],
    ids=["mixture", "hybrid", "packed_hybrid_mixture"],
)
@forked
def test_compiled_and_captured(start, family, options):
    folder = GOLDEN / "families" / family
    llm = start(folder, language_model_only=True, **options)
    found, _ = two_rounds(llm, load(folder))
    assert found.max() < (0.05 if options else 0.02)


@pytest.mark.parametrize("cache_type", CACHE_TYPES)
@forked
def test_cache_type_gives_what_its_rounding_should(start, tmp_path, cache_type):
    """One layer, since keys that differ in their last bit may round to other codes. 4 bits are compiled."""
    bits = CACHE_TYPES[cache_type]
    checkpoints.write(tmp_path, num_hidden_layers=1, head_dim=128, max_position_embeddings=1024)
    compiled = {} if bits == 4 else {"compilation_config": ENGINE["compilation_config"] | {"mode": 0}}
    llm = start(tmp_path, **PACKED | {"kv_cache_dtype": cache_type} | compiled)
    found, cached = two_rounds(llm, round_keys_and_values(load(tmp_path), bits))
    rounding, _ = errors(llm, load(tmp_path), checkpoints.prompts(500, seed=1))
    assert found.mean() < 0.003 + rounding.mean() / 8  # the noise of fp16, and of the codes that it turns
    assert cached == 576


@forked
def test_packed_cache_under_preemption_and_drafts(start, tmp_path):
    checkpoints.write(tmp_path, head_dim=128, max_position_embeddings=1024)
    options = PACKED | {"kv_cache_dtype": "tailbite_8bit", "max_model_len": 256}
    options |= {"block_size": 16, "num_gpu_blocks_override": 40}  # too few for all eight
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    graphs = {"mode": 0, "cudagraph_capture_sizes": [4, 32]}
    llm = start(tmp_path, speculative_config=drafts, compilation_config=graphs, disable_log_stats=False, **options)
    found, _ = errors(llm, load(tmp_path), checkpoints.prompts(*[70] * 8))
    counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    assert found.max() < 0.06 and found.mean() < 0.01  # rounding to 8 bits costs this model half of that
    assert counts["vllm:num_preemptions"] and counts["vllm:spec_decode_num_draft_tokens"]


@forked
def test_a_large_key_bias_beside_a_window_at_most_doubles_the_error(start, tmp_path):
    """The biased layer has wider pages than the other, which has the window."""
    window = {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1}
    usual, biased = (
        write_tiny_model(tmp_path / name, "qwen2", max_position_embeddings=1024, **window) for name in "ab"
    )
    edit_tensors(biased, lambda tensors: tensors["model.layers.0.self_attn.k_proj.bias"][15].fill_(100))
    llm = start(biased, **PACKED, compilation_config=ENGINE["compilation_config"] | {"mode": 0})
    found, _ = two_rounds(llm, load(biased))
    ids = torch.tensor(checkpoints.prompts(600), device="cuda")
    exact, rounded = (
        model(ids, use_cache=False).logits[0].float().log_softmax(-1)
        for model in (load(usual), round_keys_and_values(load(usual), 4))
    )
    assert found.mean() < 2 * (exact - rounded).gather(1, exact.argmax(1, keepdim=True)).abs().mean()


def assert_serves_text(start, folder, options):
    llm = start(folder, enforce_eager=True, skip_mm_profiling=True, max_num_batched_tokens=1024, **options)
    # A random model may write the placeholder of an image, which transformers' Gemma 4 would read as padding.
    found, _ = errors(llm, load(folder), checkpoints.prompts(3, 70), allowed=list(checkpoints.TEXT_TOKENS))
    assert found.max() < 0.05


@needs_golden
@pytest.mark.parametrize("family", checkpoints.FAMILIES)
@forked
def test_family_gives_the_log_probabilities_of_load(start, family):
    assert_serves_text(start, GOLDEN / "families" / family, FAMILY_OPTIONS.get(family, {}))


@pytest.mark.parametrize("size", checkpoints.GEMMA_4)
@forked
def test_other_sizes_of_gemma_4_give_the_log_probabilities_of_load(start, tmp_path, size):
    folder = checkpoints.published(tmp_path, "gemma4", **checkpoints.GEMMA_4[size])
    assert_serves_text(start, folder, TEXT_ONLY)


@pytest.mark.parametrize("family", checkpoints.LATENT)
@forked
def test_latent_attention_gives_the_log_probabilities_of_load(start, tmp_path, family):
    """Captured, with chunks and a prefix hit. Each bound is twice what rounding makes: bf16, and fp8 in the caches."""
    folder = checkpoints.published(tmp_path, family, **checkpoints.LATENT[family])
    found, cached = two_rounds(start(folder, dtype="bfloat16"), load(folder), longest=950)
    assert found.mean() < {"glm4_moe_lite": 0.02, "deepseek_v4": 0.04, "glm_moe_dsa": 0.08}[family]
    assert cached
