"""A platform on which the official wheel builds and calls models with no engine. Import it before the rest of vLLM.

The wheel's engines need a GPU or triton-cpu. Its models, loader and cache planning are plain torch.
"""

import torch
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability


class StandIn(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.compilation_config.custom_ops = ["none"]  # their torch forms

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """Asks the backend what a GPU's platform would, though the tests compute in fp32."""
        asked = attn_selector_config._asdict() | {"dtype": torch.float16}
        if reasons := selected_backend.get_class().validate_configuration(
            device_capability=DeviceCapability(8, 6), **asked
        ):
            raise ValueError(reasons)
        return selected_backend.get_path()


vllm.platforms.current_platform = StandIn()
torch.accelerator.empty_cache = lambda: None  # vLLM's clean-up calls it, and a CUDA build of torch would want a GPU
