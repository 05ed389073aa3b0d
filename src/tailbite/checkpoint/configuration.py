"""From the settings of config.json to transformers' configuration."""

import copy
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tailbite.checkpoint.config_limits import SCALARS
from tailbite.errors import InputError, UnsupportedError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# These could name a kernel to fetch from the hub and run, or other weights than those that were checked.
_LOADING = ("attn_implementation", "experts_implementation", "transformers_weights")
_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")  # left over from training
_RESERVED = ("self", "sub_configs", "attribute_map")
# Language models with a tower for images, which transformers does not list among its causal language models.
WRAPPERS = ("idefics3", "smolvlm", "mistral3", "qwen3_vl", "qwen3_vl_moe")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def build_config(file: Path, settings: dict[str, Any], tensors: int) -> "PreTrainedConfig":
    """The configuration of a causal language model that is stored in so many tensors."""
    if settings.get("model_type") == "mistral" and "layer_types" in settings:
        settings = settings | {"model_type": "ministral"}  # as AutoConfig does: Mistral's code has one type of layer
    kind = _config_class(file.parent, settings.get("model_type"))
    settings = _cleaned(file, kind, kind._decode_special_floats(copy.deepcopy(settings)))

    def below_errors(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    log = logging.getLogger("transformers.configuration_utils")
    log.addFilter(below_errors)  # it would print the whole configuration before it raises
    try:
        config = kind.from_dict(settings)
        mend_misread(config)
        if config.model_type == "ministral" and config.head_dim is None:  # which only Mistral's class works out
            config.head_dim = config.hidden_size // config.num_attention_heads
        if isinstance(text := config.get_text_config(), dict):
            raise ValueError(f"the architecture {config.model_type!r} has no text_config")
        config._attn_implementation = None
        config.return_dict = text.return_dict = True  # models read their decoders' results by name
        fault = _inconsistency(text, tensors)
    except Exception as error:  # configurations validate their fields with errors of many kinds
        raise InputError(f"{file} is not valid: {' '.join(str(error).split()):.400}; correct it") from error
    finally:
        log.removeFilter(below_errors)
    if fault:
        raise InputError(f"{file} has {fault}; correct it")
    return config


def mend_misread(config: Any) -> None:
    """Restates the settings of published models that transformers 5.17 would misread."""
    if config.model_type == "minimax_m2" and (width := getattr(config, "rotary_dim", None)) is not None:
        config.rope_parameters.setdefault("partial_rotary_factor", width / config.head_dim)  # or whole heads turn
    if config.model_type == "nemotron_h":  # time_step_min is for drawing new weights, but would become a floor
        config.time_step_min = max(float(config.time_step_limit[0]), 1e-30)


def _config_class(folder: Path, kind: object) -> "type[PreTrainedConfig]":
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
        raise UnsupportedError(
            f"transformers does not know the architecture {kind!r:.60} of {folder} (model_type in its config.json), "
            "and a checkpoint's own code is never run; try a newer transformers"
        )
    if CONFIG_MAPPING[kind] in MODEL_FOR_CAUSAL_LM_MAPPING or kind in WRAPPERS:
        return CONFIG_MAPPING[kind]
    whole = kind.removesuffix("_text")
    if whole in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES or "text_config" in CONFIG_MAPPING[kind].sub_configs:
        raise UnsupportedError(
            f"the multimodal architecture {kind!r} of {folder} is not supported yet, even for text alone; use a model "
            "of another family"
        )
    raise UnsupportedError(f"the architecture {kind!r} of {folder} is not a causal language model; use one that is")


def _cleaned(file: Path, kind: "type[PreTrainedConfig]", settings: dict[str, Any]) -> dict[str, Any]:
    """Every field becomes an attribute of the configuration, so none may take the place of a method."""
    from transformers.utils.quantization_config import QuantizationConfigMixin

    for key, value in settings.items():
        if key.startswith("__") or key in _RESERVED or callable(getattr(kind, key, None)):
            raise InputError(f"{key!r:.60} in {file} is not a setting; remove it")
        if key == "is_causal" and not isinstance(value, bool | None):  # attention is handed it unchecked
            raise InputError(f"is_causal in {file} must be true or false, not {value!r:.40}; correct it")
        if key in ("text_config", *getattr(kind, "sub_configs", ())) and not isinstance(value, dict | None):
            raise InputError(f"{key} in {file} must be a JSON object, not {value!r:.40}; correct it")
        if key == "text_config" and value == {}:
            raise InputError(f"text_config in {file} is empty; restore the language model's settings, or remove it")
        if key.endswith("_config") and isinstance(value, dict):
            settings[key] = _cleaned(file, QuantizationConfigMixin if key == "quantization_config" else kind, value)
    return {key: value for key, value in settings.items() if key not in (*_LOADING, *_OUTPUTS)}


def _inconsistency(text: "PreTrainedConfig", tensors: int) -> str | None:
    """What transformers would accept in the language model's settings, and trip over when the model runs."""
    blocks = getattr(text, "num_hidden_layers", 1)
    if blocks < 1:
        return f"a num_hidden_layers of {blocks}, which leaves the model no single list of decoder blocks"
    if blocks > tensors:
        return f"{blocks} blocks (num_hidden_layers), more than the model has tensors"
    own = vars(text)  # a size that differs by layer raises when it is read as an attribute
    if name := next((n for n in SCALARS if isinstance(own.get(n), list) and n not in text.__dataclass_fields__), None):
        return f"a list for {name}, which must be one number"
    if "sliding_attention" in (own.get("layer_types") or ()) and not _has_window(text):
        return "sliding_attention in layer_types, but no sliding_window in force"
    if own.get("sliding_window") == 0 and "sliding_attention" in (own.get("layer_types") or ["sliding_attention"]):
        return "a sliding_window of 0, where null means no window"
    experts, chosen = next(filter(None, map(own.get, _EXPERT_COUNTS)), None), own.get("num_experts_per_tok")
    if isinstance(experts, int) and isinstance(chosen, int) and not 0 < chosen <= experts:
        return f"a num_experts_per_tok of {chosen}, which must be from 1 to the {experts} experts"
    return None


def _has_window(text: "PreTrainedConfig") -> bool:
    try:
        return getattr(text, "sliding_window", None) is not None
    except Exception:  # it differs by layer
        return True
