"""Tokens a second of a vLLM engine on a GPU, on the 8B shape with random weights: speed.py bf16|exl3 [CACHE_TYPE]

The engine runs in this process. Each stream has a prompt of 128 tokens, and 64 steps of decoding are timed.
"""

import contextlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import isolation  # noqa: F401
import torch
from safetensors.torch import save_file

from tailbite.bench.shapes import random_model, shape_config
from tailbite.trellis.linear.module import TrellisLinear
from tailbite.trellis.linear.tensors import layer_tensors

STREAMS, PROMPT, WARM, STEPS = (1, 64), 128, 16, 64


def write(folder, packed):
    settings = shape_config("llama-3.1-8b").to_dict() | {"architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    if packed:
        model = random_model(shape_config("llama-3.1-8b"), torch.device("cuda"))
        tensors = {name: tensor for name, tensor in model.state_dict().items() if name.endswith(".weight")}
        for name, module in model.named_modules():
            tensors |= layer_tensors(name, module) if isinstance(module, TrellisLinear) else {}
        save_file(tensors, folder / "model.safetensors")
        settings["quantization_config"] = {"quant_method": "exl3", "bits": 4.0}
    (folder / "config.json").write_text(json.dumps(settings))


def start(folder, weights, cache_type):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM

    length = PROMPT + 2 * WARM + STEPS
    return LLM(
        str(folder),
        load_format="dummy" if weights == "bf16" else "auto",
        skip_tokenizer_init=True,
        max_model_len=4096,
        max_num_seqs=max(STREAMS),
        max_num_batched_tokens=2048,
        num_gpu_blocks_override=max(STREAMS) * length // 16 + 16,
        kv_cache_memory_bytes=2 << 30,
        gpu_memory_utilization=0.05,
        compilation_config={"cudagraph_capture_sizes": list(STREAMS)},
        kernel_config={"enable_jit_warmup": False},  # of samplers that are not used here
        kv_cache_dtype=cache_type,
        **({} if cache_type == "auto" else {"attention_backend": "TAILBITE"}),
    ).llm_engine


def tokens_a_second(engine, streams, timed=contextlib.nullcontext):
    from vllm import SamplingParams

    settings = SamplingParams(temperature=0, max_tokens=2 * WARM + STEPS, ignore_eos=True, detokenize=False)
    for number, prompt in enumerate(torch.randint(1000, (streams, PROMPT)).tolist()):
        engine.add_request(f"{streams}-{number}", {"prompt_token_ids": prompt}, settings)
    for _ in range(WARM):
        engine.step()
    with timed():
        engine.step()
        torch.cuda.synchronize()
        began = time.perf_counter()
        tokens = sum(len(engine.step()) for _ in range(STEPS))
        torch.cuda.synchronize()
        seconds = time.perf_counter() - began
    while engine.has_unfinished_requests():
        engine.step()
    return tokens / seconds


def main(weights, cache_type="auto", timed=contextlib.nullcontext):
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), packed=weights == "exl3")
        torch.cuda.empty_cache()
        engine = start(folder, weights, cache_type)
    for streams in STREAMS:
        print(
            f"{weights}, cache {cache_type}, {streams} at once: {tokens_a_second(engine, streams, timed):.0f} tokens/s"
        )
    return engine


if __name__ == "__main__":
    main(*sys.argv[1:])
