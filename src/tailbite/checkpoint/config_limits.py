"""Limits on the fields of config.json, checked before transformers makes lists or tensors of their sizes."""

import math
import re
from pathlib import Path
from typing import Any

from tailbite.errors import InputError

MAX_NESTING = 16
MAX_BLOCKS = 1024
MAX_PARTS = 2**14  # heads, experts or labels
MAX_WIDTH = 2**20
MAX_LENGTH = 2**31 - 1
MAX_ROPE_FACTOR = 2**20
_LARGEST_FP32 = 3.5e38

# Fields that are read with no check of their type, even from the configuration of a model that does not declare them.
_WHOLE = {
    "num_hidden_layers": (0, MAX_BLOCKS),
    "num_kv_shared_layers": (0, MAX_BLOCKS),
    "num_attention_heads": (1, MAX_PARTS),
    "num_key_value_heads": (1, MAX_PARTS),
    "head_dim": (1, MAX_WIDTH),
    "hidden_size": (1, MAX_WIDTH),
    "vocab_size": (1, MAX_LENGTH),
    "max_position_embeddings": (1, MAX_LENGTH),
    "attention_chunk_size": (1, MAX_LENGTH),
    "sliding_window": (0, MAX_LENGTH),  # Qwen2-MoE writes 0 for none
}
# The same sizes under the names that other architectures give them.
_SIZES = (
    (re.compile(r"(^|_)(n|num)_\w*(layers?|blocks)$|coder_layers$|^depths?$|^first_k_dense_replace$"), MAX_BLOCKS),
    (re.compile(r"(^|_)(n|num)_\w*(heads?|experts|labels|groups?)$"), MAX_PARTS),
    (re.compile(r"(head|rotary)_dim$|^d_model$|^n_embd$"), MAX_WIDTH),
)
_REAL = {"rope_theta": (1, 1e15), "partial_rotary_factor": (0, 1), "original_max_position_embeddings": (1, MAX_LENGTH)}
_REAL_IN_ROPE = dict.fromkeys(("factor", "attention_factor", "short_factor", "long_factor"), (2**-20, MAX_ROPE_FACTOR))
_PER_CHANNEL = ("short_factor", "long_factor")
SCALARS = (*_WHOLE, *_REAL)  # unless an architecture declares a list
_ROPE = ("rope_parameters", "rope_scaling")
_EPSILON = re.compile(r"norm_eps(ilon)?$")
_NOT_SETTINGS = ("quantization_config", "id2label", "label2id")


def check_limits(file: Path, settings: dict[str, Any]) -> None:
    """Refuse the first field, at any depth, that no model has."""
    pending: list[tuple[tuple[str, ...], Any, int]] = [((), settings, 0)]
    while pending:
        path, value, depth = pending.pop()
        if depth > MAX_NESTING:
            raise InputError(f"{file} is nested more than {MAX_NESTING} levels deep; restore it")
        if path and path[0] not in _NOT_SETTINGS and (wanted := _fault(path, value)):
            raise InputError(f"{'.'.join(path)!r:.80} in {file} must be {wanted}, not {value!r:.40}; correct it")
        if isinstance(value, dict):
            if value.get("mrope_section") is not None and not _is_sections(value["mrope_section"]):
                raise InputError(f"mrope_section in {file} must be a list of 3 or more whole numbers; correct it")
            pending += [((*path, key), each, depth + 1) for key, each in value.items()]
        elif isinstance(value, list):
            pending += [(path, each, depth + 1) for each in value]


def _is_sections(value: Any) -> bool:
    return isinstance(value, list) and len(value) >= 3 and all(type(each) is int and each >= 0 for each in value)


def _fault(path: tuple[str, ...], value: Any) -> str | None:
    """What the field at `path`, or an entry of its list, must be, if it is not."""
    key, is_number = path[-1], type(value) in (int, float)
    in_rope = any(name in path for name in _ROPE)
    if isinstance(value, list):
        return "one number" if in_rope and key in _REAL | _REAL_IN_ROPE and key not in _PER_CHANNEL else None
    if value is None:
        return None
    if key in _WHOLE:
        # Towers for images and sound use 0 and -1 in senses of their own.
        low, high = _WHOLE[key]
        low = low if path[0] in (key, "text_config") else -1
        return None if type(value) is int and low <= value <= high else f"a whole number from {low} to {high}"
    if is_number and _EPSILON.search(key):
        return None if 0 <= value <= 1 else "a number from 0 to 1"
    if bounds := _REAL.get(key) or (_REAL_IN_ROPE.get(key) if in_rope else None):
        return None if is_number and bounds[0] <= value <= bounds[1] else "a number from {:g} to {:g}".format(*bounds)
    if not is_number or key.endswith(("max_length", "_limit")):  # these say "none" by a huge number
        return None
    for pattern, limit in _SIZES:
        if not abs(value) <= limit and pattern.search(key):
            return f"at most {limit}"
    if isinstance(value, int):
        return None if abs(value) < 2**63 else "a number that fits in 64 bits"
    return None if abs(value) <= _LARGEST_FP32 or (math.isinf(value) and "max" in key) else "a finite number in fp32"
