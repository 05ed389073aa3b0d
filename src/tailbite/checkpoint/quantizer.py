"""EXL3 in transformers' `from_pretrained`."""

import inspect
import json
import logging
import re
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers.configuration_utils import PreTrainedConfig
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from transformers.utils.quantization_config import QuantizationConfigMixin

from tailbite.checkpoint.configuration import mend_misread
from tailbite.checkpoint.rope_settings import settle_rope
from tailbite.errors import InputError, UnsupportedError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

METHOD = "exl3"
# transformers passes over a quantization method that it does not know, and fills the packed layers with noise. But it
# stops at this field, and quotes it, unless it names a safetensors file. ExLlamaV3 and vLLM do not read the field.
_GUARD = "transformers_weights"
_ADVICE = "these are EXL3 weights; install tailbite, and `import tailbite` before from_pretrained"


def guarded(config: dict[str, Any]) -> dict[str, Any]:
    """The contents of a config.json that `from_pretrained` refuses until this module has been imported."""
    text = config.get("text_config")  # some multimodal checkpoints are loaded by this part alone
    return config | {_GUARD: _ADVICE} | ({"text_config": guarded(text)} if isinstance(text, dict) else {})


class Exl3Config(QuantizationConfigMixin):
    """The `quantization_config` of config.json. It only informs: the tensors say how each layer is coded."""

    def __init__(self, **fields: Any) -> None:
        self.__dict__.update(fields, quant_method=METHOD)


class _Reserved(nn.Module):
    """Holds a packed module's place, at its size so that a device map can be planned, while the rest is loaded."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        size = sum(tensor.nbytes for tensor in layer.state_dict().values())
        self.register_buffer("reserved_bytes", torch.empty(size, dtype=torch.uint8, device="meta"))


class Exl3Quantizer(HfQuantizer):
    """Leaves embeddings and norms to transformers, and reads the linear layers as `tailbite.load` does.

    transformers' loader matches tensors by name, which split, sliced, padded and older layers do not allow.
    """

    requires_calibration = True  # so that asking from_pretrained to quantize plain weights is refused
    keeps_names = False  # whether the model's state_dict is a valid checkpoint

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise UnsupportedError("EXL3 weights cannot be offloaded; give a device_map with GPUs only, or none")

    def update_attn_implementation(self, config: PreTrainedConfig) -> PreTrainedConfig:
        """The hook that sees the configuration before the model is built. It lifts the guard."""
        mend_misread(config)
        if getattr(config, _GUARD, None) == _ADVICE:
            delattr(config, _GUARD)
        return config

    update_tp_plan = update_attn_implementation  # the hook in that place in transformers 5.17

    def _process_model_before_weight_loading(
        self, model: "PreTrainedModel", *, checkpoint_files: list[str] | None = None, **kwargs: Any
    ) -> None:
        # These bring the kernels' modules, and may be the very ones whose import of transformers has led here.
        from tailbite.checkpoint.assembly import empty_module
        from tailbite.checkpoint.files import TensorFiles
        from tailbite.checkpoint.matching import Matching
        from tailbite.checkpoint.skeleton import widen_delicate

        if not checkpoint_files or not all(str(file).endswith(".safetensors") for file in checkpoint_files):
            raise InputError("EXL3 weights are read from safetensors files only; give a folder or a hub id")
        self.validate_environment(device_map=kwargs.get("device_map"))
        self._dtype, files = model.dtype, TensorFiles([Path(file) for file in checkpoint_files])
        _refuse_misread_rope(model.config, files.files[0].parent / "config.json", len(files))
        widen_delicate(model)
        self._matching = Matching(model, files)
        for path in self._matching.replaced:
            model.set_submodule(path, _Reserved(empty_module(self._matching, path, self._dtype)))
        for module in model.modules():  # some would initialise the weights of the layers that have just gone
            if not module._non_persistent_buffers_set:
                module._is_hf_initialized = True
        matching = self._matching
        layers = (layer for path in matching.replaced.keys() - matching.experts for layer in matching.replaced[path])
        own = {*matching.replaced, *(layer.key for layer in layers)}
        # Where transformers renames only a `weight`, a packed layer's tensors keep their stored names.
        own |= {
            matching.names[f"{key}.trellis"].removesuffix(".trellis")
            for key in own
            if f"{key}.trellis" in matching.names
        }
        keys = "|".join(map(re.escape, sorted(own)))
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), rf"^({keys})\."}
        absent = r"\.reserved_bytes$", *map(re.escape, matching.zeros)
        model._keys_to_ignore_on_load_missing = {*(model._keys_to_ignore_on_load_missing or ()), *absent}

    def _process_model_after_weight_loading(self, model: "PreTrainedModel", **kwargs: Any) -> "PreTrainedModel":
        from tailbite.checkpoint.assembly import read_weights

        matching = self.__dict__.pop("_matching")  # its open files must not live on in the model
        self.validate_environment(device_map=getattr(model, "hf_device_map", None))
        devices = {name: model.get_parameter_or_buffer(name).device for name in matching.others}
        for path in matching.replaced:
            devices[path] = model.get_submodule(path).reserved_bytes.device
            model.set_submodule(path, nn.Identity())  # frees the reserved bytes first
        modules, others = read_weights(matching, self._dtype, devices.__getitem__)
        for path, module in modules.items():
            model.set_submodule(path, module.eval())
        for name, tensor in others.items():  # transformers does not cast what it renames, nor know all names
            model.get_parameter_or_buffer(name).data = tensor
        self.keeps_names = matching.keeps_names
        return model.requires_grad_(False)

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        if not self.keeps_names:  # transformers' refusal sends its reader to the log for the cause
            logging.getLogger("tailbite").warning(
                "a model with packed experts, or with layers that are stored in parts, cannot be saved; copy its folder"
            )
        return self.keeps_names

    @property
    def is_trainable(self) -> bool:
        return False


def _refuse_misread_rope(config: PreTrainedConfig, file: Path, tensors: int) -> None:
    """No hook comes before transformers has read config.json, and has dropped one of two forms of rotary settings."""
    from tailbite.checkpoint.configuration import build_config
    from tailbite.checkpoint.files import read_json

    if not file.is_file() or (settled := settle_rope(file, raw := read_json(file))) == raw:
        return
    configs = config, build_config(file, raw, tensors), build_config(file, settled, tensors)
    used, misread, meant = (getattr(each.get_text_config(), "rope_parameters", None) for each in configs)
    if used == misread != meant:  # any other settings are the caller's own
        raise InputError(
            f"transformers misreads the rope_scaling in {file}; remove it and set the language model's "
            f"rope_parameters to {json.dumps(meant)}, or use tailbite.load"
        )


def mark_quantized(model: "PreTrainedModel", settings: dict[str, Any], *, keeps_names: bool) -> None:
    """Give a model from `tailbite.load` what `save_pretrained` looks for."""
    model.config.quantization_config = Exl3Config(**settings)
    model.hf_quantizer = Exl3Quantizer(model.config.quantization_config)
    model.hf_quantizer.keeps_names = keeps_names


def _register() -> None:
    """Claim the name, also from ExLlamaV3 or from an earlier import, on which transformers' decorators would raise."""
    AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = Exl3Config
    AUTO_QUANTIZER_MAPPING[METHOD] = Exl3Quantizer
    stock = inspect.unwrap(PreTrainedConfig.to_diff_dict)

    # save_pretrained drops the guard, and offers a quantizer no hook to put it back.
    @wraps(stock)
    def to_diff_dict(config: PreTrainedConfig) -> dict[str, Any]:
        fields = stock(config)
        return guarded(fields) if isinstance(vars(config).get("quantization_config"), Exl3Config) else fields

    PreTrainedConfig.to_diff_dict = to_diff_dict


_register()
