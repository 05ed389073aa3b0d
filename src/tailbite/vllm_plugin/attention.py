"""tailbite's attention and page format as a vLLM attention backend."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from vllm.config import get_current_vllm_config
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
from tailbite.memory.exact_tokens import Ring
from tailbite.memory.magnitudes import Magnitudes, layer_widths
from tailbite.runtime.device import OLDEST_CAPABILITY
from tailbite.vllm_plugin import BACKEND, CACHE_TYPES
from tailbite.vllm_plugin.batch import Batch
from tailbite.vllm_plugin.cache_types import CODE_TYPES
from tailbite.vllm_plugin.offsets import key_magnitudes
from tailbite.vllm_plugin.pages import PAGE_MULTIPLE, pages_in, token_bytes
from tailbite.vllm_plugin.seats import Seating, Seats
from tailbite.vllm_plugin.step import LATEST, Rings, attend_pages

_WIDTHS = {"auto": 16, **CACHE_TYPES}  # `auto` is also what --kv-cache-dtype-skip-layers gives a layer
_BITS_OF_TYPE = {dtype: bits for bits, dtype in CODE_TYPES.items()}


class TailbiteBackend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(_WIDTHS)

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
    """The first of the `ringed` layers finds the seating and the last one records it, so a CUDA graph holds both."""

    batch: Batch
    ringed: list[Any]  # the layers that have exact tokens, in the model's order
    seating: Seating | None = None


def _has_rings(layer: Any) -> bool:
    return isinstance(getattr(layer, "impl", None), TailbiteImpl) and layer.impl.rings is not None


class TailbiteBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(1)  # has vLLM put the decodes first
        layers = vllm_config.compilation_config.static_forward_context
        own = (layer for name, layer in layers.items() if name in layer_names and _has_rings(layer))
        # A draft layer runs several times for one step of the others, and its errors change no answer.
        self._ringed = [layer for layer in own if not getattr(layer, "is_draft_layer", False)]

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> TailbiteMetadata:
        batch = common_attn_metadata
        return self._metadata(batch, -(-batch.max_seq_len // self.kv_cache_spec.block_size))

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> TailbiteMetadata:
        return self._metadata(common_attn_metadata, None)

    def _metadata(self, batch: Any, most_pages: int | None) -> TailbiteMetadata:
        if batch.causal is not True:
            raise UnsupportedError(f"this model's attention is not causal, so drop --attention-backend {BACKEND}")
        count = batch.num_reqs
        tensors = batch.block_table_tensor[:count], batch.seq_lens[:count], batch.query_start_loc[: count + 1]
        slots, starts = batch.slot_mapping[: batch.num_actual_tokens], batch.query_start_loc_cpu[: count + 1].tolist()
        return TailbiteMetadata(Batch(*tensors, slots, starts, most_pages), self._ringed)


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
        config = get_current_vllm_config()
        if kv_cache_dtype != "auto" and config.model_config.enable_sleep_mode:  # it may discard the rings unannounced
            raise UnsupportedError(f"{kv_cache_dtype} does not work with --enable-sleep-mode: start without one")
        self._layers = config.compilation_config.static_forward_context
        self._writes, self._bits = kv_sharing_target_layer_name is None, _WIDTHS[kv_cache_dtype]
        self._magnitudes = Magnitudes()
        self.rings: Rings | None = None
        if self._writes and self._bits != 16:  # made with the weights, so that vLLM counts them before it sizes pages
            ring, count = Ring(0, LATEST, config.num_speculative_tokens), config.scheduler_config.max_num_seqs
            device = torch.get_default_device()
            self.rings = Rings(count, ring, self.num_kv_heads, head_size, torch.get_default_dtype(), device)
            self._seats = Seats(count, ring, sliding_window, device)

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Gives more bits to a layer with sharp scores or a large offset. vLLM asks for the sizes of pages next."""
        if self.rings is None:
            return
        packed = list(filter(_has_rings, self._layers.values()))
        self._magnitudes = key_magnitudes(next(layer for layer in packed if layer.impl is self), act_dtype)
        alike = [layer for layer in packed if layer.impl._bits == self._bits]
        widths = layer_widths([layer.impl._magnitudes for layer in alike], (self._bits, self._bits), centred=False)
        for layer, (bits, _) in zip(alike, widths, strict=True):  # vLLM's type of a cache can tell only one width
            layer.kv_cache_dtype = next(name for name, width in _WIDTHS.items() if width == bits)
            layer.kv_cache_torch_dtype = CODE_TYPES.get(int(bits), act_dtype)

    def _pages(self, kv_cache: Tensor) -> Pages:
        if kv_cache not in self._views:
            self._views[kv_cache] = pages_in(kv_cache.detach(), self.head_size)
        return self._views[kv_cache]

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
        step, pages = attn_metadata, self._pages(kv_cache)
        batch, options = step.batch, self._options | {"sinks": self.sinks, "alibi": self._alibi}
        rows = len(batch.slots)  # the tensors may be padded further
        if self.rings is None or layer not in step.ringed:
            if self._writes:
                pages.write(key[:rows], value[:rows], batch.slots)
            attend_pages(query, pages, batch, output, **options)
            return output
        first, last = step.ringed[0], step.ringed[-1]
        if layer is first:
            step.seating = self._seats.take(batch, last.impl._pages(last.kv_cache))
        assert step.seating is not None
        self.rings.attend(query, key[:rows], value[:rows], pages, batch, step.seating, output, **options)
        if layer is last:
            first.impl._seats.remember(step.seating, pages)
        return output
