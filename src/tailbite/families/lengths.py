"""What a model's configuration says about lengths, and how its code takes a cache."""

import inspect

from transformers import PreTrainedConfig, PreTrainedModel

from tailbite.errors import UnsupportedError


def context_length(config: PreTrainedConfig) -> int | None:
    """The most tokens that a model is made for. Rotary scaling can stretch this past `max_position_embeddings`."""
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if limit and rope.get("rope_type") in ("linear", "dynamic", "yarn") and rope.get("factor"):
        return max(limit, int(rope["factor"] * (rope.get("original_max_position_embeddings") or limit)))
    return limit


def rotary_follows_length(config: PreTrainedConfig) -> bool:
    """Whether the rotary frequencies depend on the last position in a pass."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    kinds = (each.get("rope_type") for each in (rope, *rope.values()) if isinstance(each, dict))
    return any(kind in ("dynamic", "longrope") for kind in kinds)


def has_grid_positions(config: PreTrainedConfig) -> bool:
    """Whether an image takes fewer positions than tokens (M-RoPE)."""
    return "mrope_section" in (getattr(config.get_text_config(), "rope_parameters", None) or {})


def rotary_switch(config: PreTrainedConfig) -> int | None:
    """The length past which a model turns all its tokens by other frequencies, so that cached keys no longer serve."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None


def rotary_key(config: PreTrainedConfig, length: int) -> int:
    """Two texts that start alike have the same keys there only if this is the same for their lengths."""
    if (switch := rotary_switch(config)) is not None:
        return length > switch
    return max(length - config.get_text_config().max_position_embeddings, 0) if rotary_follows_length(config) else 0


def cache_keyword(model: PreTrainedModel) -> str:
    parameters = inspect.signature(model.forward).parameters
    keyword = next((name for name in ("cache", "past_key_values") if name in parameters), None)
    if keyword is None:
        raise UnsupportedError(f"{type(model).__name__} keeps no cache of keys and values; use model.generate")
    if model.can_generate() and not model._supports_default_dynamic_cache():
        raise UnsupportedError(f"{type(model).__name__} keeps a cache of its own kind; use model.generate")
    return keyword
