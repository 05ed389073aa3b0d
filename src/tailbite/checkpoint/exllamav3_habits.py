"""Where ExLlamaV3 stores or runs a family otherwise than transformers, and its files do not say so."""

from transformers import PreTrainedConfig, PreTrainedModel

from tailbite.errors import UnsupportedError

# It divides the up projections of these families' routed experts, to keep their activations within fp16.
_EXPERT_DIVISORS = {"laguna": 128, "mistral4": 128}
# It takes these families' sliding_window for the number of earlier tokens, where transformers counts the present one.
_WIDER_WINDOWS = ("laguna",)


def _family(config: PreTrainedConfig) -> str:
    """The language model's type, or nothing if the version starts with "tailbite", which rules these habits out."""
    settings = getattr(config, "quantization_config", None) or {}
    writer = (settings if isinstance(settings, dict) else vars(settings)).get("version")
    return "" if str(writer).startswith("tailbite") else config.get_text_config().model_type


def expert_divisor(config: PreTrainedConfig) -> int:
    """What the stored routed experts' results must be multiplied by."""
    return _EXPERT_DIVISORS.get(_family(config), 1)


def adopt_window(model: PreTrainedModel) -> None:
    """Give a newly built model the window with which its checkpoint was calibrated, and runs in ExLlamaV3."""
    if _family(model.config) in _WIDER_WINDOWS:
        for holder in (model.config.get_text_config(), *model.modules()):
            if getattr(holder, "sliding_window", None):
                holder.sliding_window += 1


def refuse_left_out(config: PreTrainedConfig, name: str) -> None:
    """Name the cause of a missing tensor that a new download would lack too."""
    if config.model_type == "minimax_m2" and name.endswith(".e_score_correction_bias"):
        raise UnsupportedError(
            f"the routing bias {name} is missing, since ExLlamaV3 leaves it out of MiniMax-M2, and such files are not "
            "supported yet; convert the original with `tailbite quantize`"
        )
