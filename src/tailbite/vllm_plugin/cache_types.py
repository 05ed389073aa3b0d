"""The values of `--kv-cache-dtype`."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.v1.kv_cache_interface import KVQuantMode

from tailbite.errors import UnsupportedError
from tailbite.vllm_plugin import BACKEND, CACHE_TYPES

# Of a cache type, only its torch dtype reaches the backend's `customize_spec`. So that must tell the width.
CODE_TYPES: dict[int, torch.dtype] = {bits: getattr(torch, f"uint{bits}") for bits in range(2, 9)}


def handler(type_name: str, bits: int) -> type:
    class Handler:
        name = type_name

        def torch_dtype(self) -> torch.dtype:
            return CODE_TYPES[bits]

        def quant_mode(self) -> Any:
            config = get_current_vllm_config_or_none()
            if config is not None:  # every layer of vLLM's MLA asks this as it is built
                refuse_latent_attention(config)
            return KVQuantMode.CUSTOM

    return Handler


def refuse_latent_attention(config: Any) -> None:
    """Such a model may choose its own backend, which then keeps its own format whatever was asked for."""
    cache_type = config.cache_config.cache_dtype
    if cache_type in CACHE_TYPES and config.model_config is not None and config.model_config.is_deepseek_mla:
        raise UnsupportedError(
            f"{cache_type} cannot hold the cache of latent attention: "
            f"start without --kv-cache-dtype {cache_type} and --attention-backend {BACKEND}"
        )


def guard_own_attention() -> None:
    """Extends vLLM's checks of the models whose layers ask a cache type nothing as they are built."""
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP, DeepseekV4ForCausalLMConfig

    class Checks(DeepseekV4ForCausalLMConfig):
        @staticmethod
        def verify_and_update_config(vllm_config: Any) -> None:
            refuse_latent_attention(vllm_config)
            DeepseekV4ForCausalLMConfig.verify_and_update_config(vllm_config)

    for architecture, checks in MODELS_CONFIG_MAP.items():  # `register_model_config` would warn at every start
        if checks is DeepseekV4ForCausalLMConfig:
            MODELS_CONFIG_MAP[architecture] = Checks
