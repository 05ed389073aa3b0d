"""A platform on which vLLM's own wheel runs on a CPU. Import it before Triton and vLLM; or run it, for vLLM's command.

The wheel's models are plain torch, and Triton's interpreter runs its engine's kernels. Attention must be tailbite's.
"""

import isolation  # noqa: F401  # isort: skip

import os

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_WORKER_MULTIPROC_METHOD="fork",  # so that workers have this platform too
    VLLM_DISABLE_SHARED_EXPERTS_STREAM="1",
    TRITON_INTERPRET="1",
    CUDA_VISIBLE_DEVICES="",  # vLLM then keeps Triton, though that finds no driver
)

import torch
import vllm.platforms
from triton.runtime import interpreter
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability


class StandIn(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        from vllm.config import CompilationMode

        compilation = vllm_config.compilation_config
        compilation.custom_ops, compilation.cudagraph_capture_sizes = ["none"], []  # their torch forms, and no graphs
        if compilation.mode == CompilationMode.VLLM_COMPILE:  # its passes need the GPU's extension
            compilation.mode, compilation.ir_enable_torch_wrap = CompilationMode.DYNAMO_TRACE_ONCE, False
        vllm_config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"
        vllm_config.scheduler_config.async_scheduling = vllm_config.kernel_config.enable_jit_warmup = False

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """Asks the backend what a GPU's platform would, though the tests compute in fp32."""
        asked = attn_selector_config._asdict() | {"dtype": torch.float16}
        if reasons := selected_backend.get_class().validate_configuration(
            device_capability=DeviceCapability(8, 6), **asked
        ):
            raise ValueError(reasons)
        return selected_backend.get_path()


def _patch_tensor(tensor, scope, usual=interpreter._patch_lang_tensor):
    """The interpreter takes an array of one element for a number, which numpy no longer allows."""
    usual(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


interpreter._patch_lang_tensor = _patch_tensor
vllm.platforms.current_platform = StandIn()
torch.ops._C.init_cpu_memory_env = lambda nodes: None  # of the CPU build's extension
torch.accelerator.empty_cache = lambda: None  # vLLM's clean-up calls it, and a CUDA build of torch would want a GPU

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
