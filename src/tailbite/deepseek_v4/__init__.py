"""DeepSeek-V4's compressed attention, on caches that have the bytes of vLLM's."""

from tailbite.deepseek_v4.caches.api import IndexerCache, KeyCache
from tailbite.deepseek_v4.compressor.api import Compressor
from tailbite.deepseek_v4.indexer.api import choose_entries, quantize_queries
from tailbite.deepseek_v4.layer import AttentionLayer
from tailbite.deepseek_v4.layer_cache import LayerCache
from tailbite.deepseek_v4.sparse.api import sparse_attend
from tailbite.deepseek_v4.sparse.keys import Keys

__all__ = [
    "AttentionLayer",
    "Compressor",
    "IndexerCache",
    "KeyCache",
    "Keys",
    "LayerCache",
    "choose_entries",
    "quantize_queries",
    "sparse_attend",
]
