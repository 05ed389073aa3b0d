"""Whole engines, and the server, on a CPU."""

import itertools
from pathlib import Path

import checkpoints
import pytest
import torch
from engine import DEFAULTS, run_engine
from exl3_checkpoints import edit_tensors
from oracle import differences, round_keys_and_values
from safetensors.torch import load_file
from server import log_probabilities, serving
from tiny_models import VOCABULARY

import tailbite

PROMPTS, GOLDEN = checkpoints.prompts(1, 7, 40, 150), checkpoints.GOLDEN


def assert_matches(model, prompts, answers, tolerance=2e-3):
    """vLLM's tokens are the model's greedy ones, with its log-probabilities."""
    for prompt, answer in zip(prompts, answers, strict=True):
        ids, model.config.cached_tokens = torch.tensor([prompt + answer["tokens"]]), answer["cached"]
        best, tokens = model(ids, use_cache=False).logits[0, len(prompt) - 1 : -1].log_softmax(-1).max(-1)
        assert tokens.tolist() == answer["tokens"]
        assert (best - torch.tensor(answer["logprobs"])).abs().max() < tolerance


def decisive_prompt(model, length):
    """One on whose greedy path no choice of a token or of experts is so close that rounding could turn it."""
    for seed in itertools.count():
        ids = torch.tensor(checkpoints.prompts(length, seed=seed))
        for _ in range(12):
            output = model(ids, output_router_logits=True)
            ids = torch.cat([ids, output.logits[:, -1:].argmax(-1)], 1)
        choices = [output.logits[0, length - 1 :].topk(2)[0]]
        choices += [scores.topk(3)[0][:, 1:] for scores in getattr(output, "router_logits", ())]
        if -torch.cat(choices).diff().max() > 0.01:
            return ids[0, :length].tolist()


@pytest.mark.parametrize(
    ("write", "variants"),
    [(checkpoints.dense, [{}]), (checkpoints.mixture, [{}, {"enable_expert_parallel": True}])],
    ids=["dense", "mixture"],
)
def test_two_ranks_give_the_tokens_of_one(tmp_path, write, variants):
    model = tailbite.load(write(tmp_path))
    prompts = [decisive_prompt(model, length) for length in (1, 7, 20, 40)]
    alone = run_engine(tmp_path, prompts)
    assert_matches(model, prompts, alone["answers"][0])
    for options in variants:
        result = run_engine(tmp_path, prompts, tensor_parallel_size=2, **options)
        assert [a["tokens"] for a in result["answers"][0]] == [a["tokens"] for a in alone["answers"][0]]
        assert_matches(model, prompts, result["answers"][0])
        assert len(result["bytes"]) == 2 and max(result["bytes"]) < 0.8 * alone["bytes"][0]


def test_compiled_pipeline_of_two_stages_serves_any_number_of_rows(tmp_path):
    model = tailbite.load(checkpoints.dense(tmp_path))
    result = run_engine(tmp_path, PROMPTS, PROMPTS[:1], enforce_eager=False, pipeline_parallel_size=2)
    assert_matches(model, PROMPTS + PROMPTS[:1], result["answers"][0] + result["answers"][1])


@pytest.mark.skipif(not GOLDEN.is_dir(), reason="the peers' recorded outputs are not here (set TAILBITE_SHARED)")
def test_golden_checkpoint_gives_the_peers_tokens_and_stays_packed():
    folder, golden = GOLDEN / "exl3-checkpoint", load_file(GOLDEN / "exl3-checkpoint-logits.safetensors")
    ids = golden["input_ids"].flatten().tolist()
    result = run_engine(folder, [ids], scores=True, dtype="float16", max_model_len=len(ids) + 16)
    answer = result["answers"][0][0]
    top = torch.tensor(answer["top"] + answer["tokens"][:1])
    agreement = (top == golden["logits"].flatten(0, -2).argmax(-1)).float().mean()
    size = result["bytes"][0] / (folder / "model.safetensors").stat().st_size
    print(f"top token at {agreement:.1%} of {len(ids)} positions; weights take {size:.3f} of the checkpoint")
    assert agreement >= 0.98
    assert size < 1.1


@pytest.mark.parametrize(("architecture", "bits"), [("llama", 4), ("gemma3_text", 7)])
def test_packed_cache_with_shared_prefixes_chunks_and_windows(tmp_path, architecture, bits):
    window = {"sliding_window": 40} if architecture == "gemma3_text" else {}
    model = round_keys_and_values(tailbite.load(checkpoints.write(tmp_path, architecture, **window)), bits)
    again = [PROMPTS[3], PROMPTS[3][:100] + PROMPTS[2]]
    options = {"max_num_batched_tokens": 48, "enable_prefix_caching": True}
    first, second = run_engine(tmp_path, PROMPTS, again, kv_cache_dtype=f"tailbite_{bits}bit", **options)["answers"]
    assert_matches(model, PROMPTS + again, first + second, tolerance=0.02)
    assert second[0]["cached"] == 144
    assert window or second[1]["cached"] == 96  # of a window's pages, vLLM keeps those at a prompt's end


def test_layers_that_share_keys_read_the_packed_pages_of_their_source(tmp_path):
    settings = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 40, "global_head_dim": 64}
    settings |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 32}
    folder = checkpoints.write(tmp_path, "gemma4_text", vocab_size_per_layer_input=VOCABULARY, **settings)
    (answer,) = run_engine(folder, PROMPTS[3:], kv_cache_dtype="tailbite_8bit")["answers"][0]
    assert differences(tailbite.load(folder), PROMPTS[3], answer["tokens"], answer["logprobs"]).mean() < 0.05


def test_missing_norm_stops_the_start(tmp_path):
    edit_tensors(checkpoints.write(tmp_path), lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(RuntimeError, match=r"tensor model\.norm\.weight is missing"):
        run_engine(tmp_path)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A client of `vllm serve`, and the folder."""
    scratch = tmp_path_factory.mktemp("served")
    options, command = DEFAULTS | {"enable_prompt_tokens_details": True}, [Path(__file__).with_name("stand_in.py")]
    with serving(checkpoints.dense(scratch), scratch, options, command=command) as client:
        yield client, scratch


def test_server_gives_the_models_log_probabilities_to_eight_at_once(served):
    (client, folder), (prefix,) = served, checkpoints.prompts(40)
    prompts = [prefix + own for own in checkpoints.prompts(*range(1, 80, 10), seed=1)]
    (first, _), (second, cached) = (log_probabilities(client, tailbite.load(folder), prompts) for _ in range(2))
    print(f"log-probabilities differ by at most {max(first, second):.2g}")
    assert max(first, second) < 0.02 and min(cached) >= 32


def test_server_streams_a_chat(served):
    client, _ = served
    request = {"model": "model", "messages": [{"role": "user", "content": "What is the capital of France?"}]}
    request |= {"max_tokens": 16, "temperature": 0}
    pieces = [chunk.choices[0].delta.content or "" for chunk in client.chat.completions.create(**request, stream=True)]
    print("".join(pieces))
    assert sum(map(bool, pieces)) > 1
    assert "".join(pieces) == client.chat.completions.create(**request).choices[0].message.content
