"""tailbite's backend in the place of the CPU's own. The CPU build has no hook for cache types, and takes no other."""

from dataclasses import replace

import torch
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from tailbite.vllm_plugin.attention import TailbiteBackend, TailbiteImpl
from tailbite.vllm_plugin.cache_types import CODE_TYPES


class Impl(TailbiteImpl):
    def __init__(self, heads, size, scale, key_heads, alibi, window, cache_type, *others, **options):
        super().__init__(
            heads, size, scale, key_heads, alibi, window, f"tailbite_{Backend.bits}bit", *others, **options
        )


class Backend(TailbiteBackend):
    bits = None
    supported_dtypes = (torch.float32, *TailbiteBackend.supported_dtypes)

    @staticmethod
    def get_name():
        return "CPU_ATTN"

    @staticmethod
    def get_impl_cls():
        return Impl

    @classmethod
    def customize_spec(cls, spec):
        return super().customize_spec(spec if spec.state_content_bytes else replace(spec, dtype=CODE_TYPES[cls.bits]))


def register(bits):
    """For an engine in this process."""
    Backend.bits = bits
    register_backend(AttentionBackendEnum.CPU_ATTN, f"{__name__}.Backend")
