"""The vLLM plugin. vLLM calls `register` in each of its processes. What `bench` times needs no vLLM."""

import functools
import logging
from typing import Any

TESTED_VERSION = "0.36.0"
BACKEND = "TAILBITE"
CACHE_TYPES = {f"tailbite_{bits}bit": bits for bits in range(2, 9)}

logger = logging.getLogger("vllm.tailbite")  # vLLM gives only its own loggers a handler


@functools.cache
def register() -> None:
    """Adds the names. Kernels are imported when a model asks for them, and no failure here stops another model."""
    import vllm

    if vllm.__version__.partition("+")[0] != TESTED_VERSION:
        logger.warning(
            "tailbite is tested with vLLM %s, not %s. If an EXL3 model or tailbite's cache fails, install vllm==%s",
            TESTED_VERSION, vllm.__version__, TESTED_VERSION,
        )  # fmt: skip
    for what, step in (("EXL3 weights", _register_weights), ("cache types", _register_cache)):
        try:
            step()
        except Exception as error:  # another release may move or change anything
            logger.warning("tailbite's %s are not available in vLLM %s: %r", what, vllm.__version__, error)


def _register_weights() -> None:
    from vllm.model_executor.layers.quantization import register_quantization_config

    from tailbite.vllm_plugin.config import METHOD, Exl3Config

    register_quantization_config(METHOD)(Exl3Config)


def _register_cache() -> None:
    from vllm.config import cache
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    from tailbite.vllm_plugin.cache_types import guard_own_attention, handler

    guard_own_attention()
    register_backend(BACKEND, "tailbite.vllm_plugin.attention.TailbiteBackend")
    # A spawned engine or worker unpickles its configuration, which holds this member, before it loads any plugin.
    AttentionBackendEnum[BACKEND].__reduce_ex__ = lambda protocol: (_registered_backend, ())
    for name, bits in CACHE_TYPES.items():
        cache.register_kv_cache_dtype(name)(handler(name, bits))


def _registered_backend() -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    register()
    return AttentionBackendEnum[BACKEND]
