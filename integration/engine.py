"""One engine on a CPU. Each needs a process of its own: `run_engine` starts this file with a job."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import isolation  # noqa: F401

DEFAULTS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 512,
    "max_num_seqs": 8,
    "block_size": 16,
    "kv_cache_memory_bytes": 1 << 26,
    "attention_backend": "TAILBITE",
}


class Probe:
    """Mixed into vLLM's workers."""

    def weight_bytes(self):
        model = self.model_runner.get_model()
        tensors = [*model.parameters(), *(b for name, b in model.named_buffers() if "cos_sin_cache" not in name)]
        return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def start(model, **options):
    if options.get("tensor_parallel_size", 1) * options.get("pipeline_parallel_size", 1) == 1:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    import stand_in  # noqa: F401
    from vllm import LLM
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda call: call()  # it would import vLLM again to look at the model's class

    return LLM(str(model), skip_tokenizer_init=True, worker_extension_cls="engine.Probe", **DEFAULTS | options)


def _answer(llm, prompts, scores):
    from vllm import SamplingParams

    settings = SamplingParams(
        temperature=0,
        max_tokens=12,
        ignore_eos=True,
        detokenize=False,
        logprobs=0,
        prompt_logprobs=1 if scores else None,
    )
    for result in llm.generate([{"prompt_token_ids": ids} for ids in prompts], settings, use_tqdm=False):
        output = result.outputs[0]
        yield {
            "tokens": list(output.token_ids),
            "logprobs": [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)],
            "top": [min(step, key=lambda token: step[token].rank) for step in (result.prompt_logprobs or [])[1:]],
            "cached": result.num_cached_tokens,
        }


def run_engine(model, *batches, scores=False, **options):
    """{"answers": for each batch of prompts in turn, "bytes": of each rank's weights}. A failure carries the log."""
    with tempfile.TemporaryDirectory() as folder:
        job, result = Path(folder, "job.json"), Path(folder, "result.json")
        job.write_text(json.dumps([str(model), batches, scores, options]))
        done = subprocess.run(
            [sys.executable, __file__, job, result],
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=1500,
        )  # fmt: skip
        if not result.exists():
            raise RuntimeError(done.stdout[-20000:])
        return json.loads(result.read_text())


def main(job, result):
    model, batches, scores, options = json.loads(job.read_text())
    llm = start(model, **options)
    answers = [list(_answer(llm, prompts, scores)) for prompts in batches]
    result.write_text(json.dumps({"answers": answers, "bytes": llm.collective_rpc("weight_bytes")}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
