"""Checks each kernel's result, then times it beside the device's ceiling, torch and the peers."""

from collections.abc import Callable, Iterator

import torch

from tailbite.bench import (
    attention,
    convert,
    deepseek_v4,
    deepseek_v4_attention,
    drafts,
    engine,
    experts,
    generate,
    host,
    loading,
    lora,
    offload,
    server,
    trellis,
    vllm_plugin,
)
from tailbite.bench.results import Result

SUITES: dict[str, Callable[[torch.device], Iterator[Result]]] = {
    "linear": trellis.linear,
    "search": trellis.search,
    "experts": experts.experts,
    "decode": attention.decode,
    "prefill": attention.prefill,
    "cache": attention.cache,
    "host": host.host,
    "generate": generate.generate,
    "lora": lora.lora,
    "offload": offload.offload,
    "engine": engine.engine,
    "server": server.server,
    "drafts": drafts.drafts,
    "loading": loading.loading,
    "convert": convert.convert,
    "vllm": vllm_plugin.vllm,
    "v4-caches": deepseek_v4.caches,
    "v4-compressor": deepseek_v4.compressor,
    "v4-indexer": deepseek_v4_attention.indexer,
    "v4-sparse": deepseek_v4_attention.sparse,
}
