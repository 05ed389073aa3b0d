"""EXL3 as a vLLM quantization method. vLLM imports this for any model, so the rest is imported where it is needed."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from tailbite.errors import UnsupportedError
from tailbite.runtime.device import OLDEST_CAPABILITY

if TYPE_CHECKING:
    from tailbite.vllm_plugin.survey import Survey

METHOD = "exl3"
# vLLM's merged layers: the names of their stored parts, and the ids by which it loads them.
_MERGED: dict[str, dict[str, str | int]] = {
    "qkv_proj": {"q_proj": "q", "k_proj": "k", "v_proj": "v"},
    "gate_up_proj": {"gate_proj": 0, "up_proj": 1},
}


class Exl3Config(QuantizationConfig):
    """Made in the first process, which checks the checkpoint, and pickled to the workers."""

    survey: "Survey"
    _drops_head = False
    _has_head = False  # vLLM has asked how to run one. Its GPT-OSS and DeepSeek-V4 take only a plain head

    def get_name(self) -> str:
        return METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        from vllm.platforms import current_platform

        return [torch.float16, torch.bfloat16, *[torch.float32] * current_platform.is_cpu()]

    @classmethod
    def get_min_capability(cls) -> int:
        return 10 * OLDEST_CAPABILITY[0] + OLDEST_CAPABILITY[1]

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Exl3Config":
        return cls()  # the tensors say how each layer is coded

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        from vllm.platforms import current_platform

        from tailbite.vllm_plugin.survey import survey

        if not (current_platform.is_cuda() or current_platform.is_cpu()):
            raise UnsupportedError(
                f"EXL3 weights run on NVIDIA GPUs and on CPUs, not on {current_platform.device_name}"
            )
        self.survey = survey(model_name, revision)
        if hf_config is None:
            return
        # vLLM's own Gemma 2 has no head, and multiplies by the embedding, of which a stored head is a rounded copy.
        self._drops_head = hf_config.model_type == "gemma2" and hf_config.tie_word_embeddings
        if self.survey.head and not self._drops_head:  # vLLM unties only a head that is stored as `lm_head.weight`
            hf_config.tie_word_embeddings = hf_config.get_text_config().tie_word_embeddings = False
        if self.survey.window:
            hf_config.get_text_config().sliding_window = self.survey.window
        if self.survey.indexer_interleaves is not None:
            hf_config.get_text_config().indexer_rope_interleave = self.survey.indexer_interleaves
        # vLLM finds a compiled model again by its configuration, and the rates and codebooks are compiled into it.
        hf_config.exl3_formats = self.survey.digest

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.survey.plain |= {
            name.removesuffix(".weight") for name in hf_to_vllm_mapper.apply_list(self.survey.weights)
        }

    def get_checkpoint_weight_mapper(self) -> Any:
        """Where the model's own code has a fused projection (Phi-3), EXL3 still stores the parts."""
        from vllm.distributed import get_pp_group
        from vllm.model_executor.models.utils import WeightsMapper
        from vllm.platforms import current_platform

        from tailbite.vllm_plugin.survey import EXPERT

        stacked = {
            f".{part}.": (f".{leaf}.", shard) for leaf in self.survey.fused for part, shard in _MERGED[leaf].items()
        }
        dropped = {"lm_head.": None} if self._drops_head else {}
        own = WeightsMapper(orig_to_new_stacked=stacked, orig_to_new_prefix=dropped, orig_to_new_regex={EXPERT: None})
        rewriting, head = replace(self.survey.rewriting, device=current_platform.device_type), self.survey.head
        if head and not self._has_head and not self._drops_head and get_pp_group().is_last_rank:
            rewriting.decoded = rewriting.decoded | {head.key: [head]}
        if rewriting:
            if not hasattr(own, "weights_transforms"):
                raise UnsupportedError("this EXL3 model needs a later vLLM: install vllm==0.36.0")
            own.weights_transforms.append(rewriting)
        return super().get_checkpoint_weight_mapper() | own

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        from tailbite.vllm_plugin.experts import Exl3ExpertsMethod
        from tailbite.vllm_plugin.linear import Exl3LinearMethod

        _refuse_options(self.survey.tower_fault)
        if isinstance(layer, RoutedExperts):
            if (mixtures := self.survey.mixtures) is None:
                raise UnsupportedError(f"only tailbite.load reads the experts of {prefix}, not vLLM")
            return Exl3ExpertsMethod(layer.moe_config, mixtures)
        if isinstance(layer, ParallelLMHead):
            self._has_head = True
            return Exl3LinearMethod(prefix or "lm_head") if self.survey.head and not self._drops_head else None
        if not isinstance(layer, LinearBase):
            return None
        parent, dot, leaf = prefix.rpartition(".")
        parts = self.packed_modules_mapping.get(leaf) or _MERGED.get(leaf, [leaf])
        if prefix in self.survey.plain or all(parent + dot + part in self.survey.plain for part in parts):
            return UnquantizedLinearMethod()
        return Exl3LinearMethod(prefix, halved=leaf == "gate_up_proj" and leaf in self.survey.fused)


def _refuse_options(tower_fault: str | None) -> None:
    from vllm.config import get_current_vllm_config_or_none
    from vllm.config.kernel import MEGA_MOE_BACKENDS

    if (config := get_current_vllm_config_or_none()) is None:
        return
    multimodal = config.model_config.multimodal_config
    if tower_fault and multimodal is not None and not multimodal.language_model_only:
        raise UnsupportedError(f"this model can only serve text, so start it with --language-model-only: {tower_fault}")
    load_format, moe_backend = config.load_config.load_format, config.kernel_config.moe_backend
    asked = {
        "--enable-lora": config.lora_config is not None,
        "--cpu-offload-gb": config.offload_config.uva.cpu_offload_gb,
        "--offload-group-size": config.offload_config.prefetch.offload_group_size,
        f"--load-format {load_format}": load_format in ("dummy", "sharded_state"),
        f"--moe-backend {moe_backend}": moe_backend in MEGA_MOE_BACKENDS,  # vLLM would make experts, and load none
    }
    for option, given in asked.items():
        if given:
            raise UnsupportedError(f"EXL3 weights do not work with {option}: start without it")
