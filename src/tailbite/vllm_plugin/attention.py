"""tailbite's attention and page format as a vLLM attention backend."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    MultipleOf,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from tailbite.cache.formats import MAX_HEAD_SIZE
from tailbite.cache.pages import Pages
from tailbite.errors import UnsupportedError
from tailbite.runtime.device import OLDEST_CAPABILITY
from tailbite.vllm_plugin import BACKEND, CACHE_TYPES
from tailbite.vllm_plugin.cache_types import CODE_TYPES
from tailbite.vllm_plugin.pages import PAGE_MULTIPLE, RequestGroup, attend_groups, group_requests, pages_in, token_bytes

_WIDTHS = {"auto": 16, **CACHE_TYPES}  # `auto` is also what --kv-cache-dtype-skip-layers gives a layer
_BITS_OF_TYPE = {dtype: bits for bits, dtype in CODE_TYPES.items()}


class TailbiteBackend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(_WIDTHS)
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return BACKEND

    @staticmethod
    def get_impl_cls() -> type["TailbiteImpl"]:
        return TailbiteImpl

    @staticmethod
    def get_builder_cls() -> type["TailbiteBuilder"]:
        return TailbiteBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(PAGE_MULTIPLE)]

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if spec.head_size_v != spec.head_size:
            raise UnsupportedError(f"keys and values differ in size here, so drop --attention-backend {BACKEND}")
        if spec.state_content_bytes is not None or spec.dtype not in _BITS_OF_TYPE:
            return spec
        size = token_bytes(spec.head_size, _BITS_OF_TYPE[spec.dtype])
        return replace(spec, dtype=torch.uint8, state_content_bytes=size)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return KVCacheLayout.LBHNC, KVCacheLayout.BLHNC  # those that keep a head's tokens together

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_HEAD_SIZE

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return tuple(capability) >= OLDEST_CAPABILITY

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False  # one may cut a block by tokens, which the planes of a page do not allow

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False  # decodes are told from prefills on the host


@dataclass
class TailbiteMetadata:
    groups: list[RequestGroup]


class TailbiteBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(1)  # has vLLM put the decodes first

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> TailbiteMetadata:
        batch = common_attn_metadata
        return _metadata(batch, -(-batch.max_seq_len // self.kv_cache_spec.block_size))

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> TailbiteMetadata:
        return _metadata(common_attn_metadata, None)


def _metadata(batch: Any, most_pages: int | None) -> TailbiteMetadata:
    if batch.causal is not True:
        raise UnsupportedError(f"this model's attention is not causal, so drop --attention-backend {BACKEND}")
    tensors = batch.block_table_tensor, batch.seq_lens, batch.query_start_loc
    starts = batch.query_start_loc_cpu[: batch.num_reqs + 1].tolist()
    return TailbiteMetadata(group_requests(*tensors, starts, tokens=batch.num_actual_tokens, most_pages=most_pages))


class TailbiteImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        if kv_cache_dtype not in _WIDTHS:
            raise UnsupportedError(f"{BACKEND} takes --kv-cache-dtype {', '.join(_WIDTHS)}, not {kv_cache_dtype}")
        refused = [name for name, value in others.items() if value is not None]
        if refused := refused + [f"{attn_type} attention"] * (attn_type != AttentionType.DECODER):
            raise UnsupportedError(f"this model needs {', '.join(refused)}, so drop --attention-backend {BACKEND}")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.kv_cache_dtype, self.sinks = float(scale), kv_cache_dtype, sinks
        self._options = {"scale": self.scale, "window": sliding_window, "soft_cap": logits_soft_cap or None}
        self._alibi = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self._views = WeakIdKeyDictionary()  # weak, since vLLM frees the trial cache with which it measures memory

    def _pages(self, kv_cache: Tensor) -> Pages:
        if kv_cache not in self._views:
            self._views[kv_cache] = pages_in(kv_cache.detach(), self.head_size, _WIDTHS[self.kv_cache_dtype])
        return self._views[kv_cache]

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if kv_cache.numel():  # the run that measures memory has no cache yet
            rows = min(len(key), len(slot_mapping))  # either may be padded
            self._pages(kv_cache).write(key[:rows], value[:rows], slot_mapping[:rows])

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: TailbiteMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:
            return output.zero_()
        pages, groups = self._pages(kv_cache), attn_metadata.groups
        attend_groups(query, pages, groups, output, sinks=self.sinks, alibi=self._alibi, **self._options)
        return output
