"""Which stored tensors a model may leave unread. Without any other, it would compute something else."""

import logging
import re
from collections.abc import Sequence

from transformers import PreTrainedModel

from tailbite.errors import InputError, UnsupportedError

MEND = "the checkpoint is damaged or its config.json belongs to another model"
_BLOCK = re.compile(r".*?\.\d+\.")  # the start of a name, up to its block's number
# Towers for images and sound, and layers that draft tokens ahead.
_BESIDE = re.compile(r"vision|visual|image|video|audio|speech|projector|mtp|nextn|draft")
_JOINS_DRAFT = re.compile(r"(enorm|hnorm|eh_proj)\.")  # in a draft layer that is numbered as one more block
_ADAPTER = re.compile(r"\.lora_(A|B|embedding_[AB]|magnitude_vector)\b")
ACTIVATION_SCALES = r"\.(input|activation|k|v|kv|q|prob|output)_scale(_ub)?"  # also of caches; for kernels in FP8
# Those, and tables and causal masks that older code stored.
_DERIVED = re.compile(
    r"(inv_freq|(cos|sin)_cached|position_ids|masked_bias|causal_mask|_extra_state|\.(attn|attention)\.bias"
    rf"|{ACTIVATION_SCALES})$"
)


def dropped(model: PreTrainedModel, unread: list[str]) -> list[str]:
    """Of the names that `model` has no weight for, those of packed layers, adapters, the decoder and the head."""
    if not unread:
        return []
    optional = [re.compile(pattern) for pattern in model._keys_to_ignore_on_load_unexpected or ()]
    computed = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    roots = {name for parent in (model, model.base_model) for name, _ in parent.named_children()} | {"language_model"}
    blocks = {name: block[0] if (block := _BLOCK.match(name)) else name for name in unread}
    drafts = {block for name, block in blocks.items() if _JOINS_DRAFT.match(name, len(block))}
    drafts -= {f"{path}." for path, _ in model.named_modules()}
    return [
        name
        for name, block in blocks.items()
        if name.partition(".")[0] in roots or name.endswith(".trellis") or _ADAPTER.search(name)
        if not (name in computed or block in drafts or _BESIDE.search(block) or _DERIVED.search(name))
        if not any(pattern.search(name) for pattern in optional)
    ]


def refuse_unread(model: PreTrainedModel, unread: list[str], *, has_experts: bool) -> None:
    """Of an EXL3 checkpoint. A packed layer may not go unread even in a tower, if the model has that tower."""
    built = tuple(f"{path}." for path, _ in model.named_modules() if _BESIDE.search(path.rpartition(".")[2]))
    unused = dropped(model, unread) + [name for name in unread if name.endswith(".trellis") and name.startswith(built)]
    packed = [name for name in unused if name.endswith(".trellis")]
    # A family with other experts comes first, since its other names may differ too.
    if name := min(packed, key=lambda name: (".experts." not in name, "lm_head" not in name), default=None):
        key = name.removesuffix(".trellis")
        if key.endswith("lm_head") and not model.can_generate():
            raise UnsupportedError(
                f"EXL3 is read as a causal language model, not as {type(model).__name__}; "
                "use AutoModelForCausalLM, and take its .model"
            )
        if ".experts." in key and not has_experts:
            raise UnsupportedError(
                f"{key} is an expert, but {type(model).__name__} has no experts that are MLPs of two or three linear "
                "layers, the only kind that is supported yet"
            )
        raise InputError(f"tensor {name} has no linear layer in {type(model).__name__}; {MEND}")
    if unused:
        raise no_place(model, unused[0])


def log_unread(names: Sequence[str]) -> None:
    """Names each block or layer once."""
    places = dict.fromkeys(found[0] if (found := _BLOCK.match(name)) else name for name in names)
    if places:
        listed = ", ".join(place + "*" * place.endswith(".") for place in places)
        logging.getLogger("tailbite").info("%d tensors of the checkpoint are not read: %s", len(names), listed)


def no_place(model: PreTrainedModel, name: str) -> InputError:
    if _ADAPTER.search(name):
        return InputError(
            f"tensor {name} is part of a LoRA adapter, which is not applied; merge it into the model first"
        )
    return InputError(
        f"tensor {name} has no place in the {type(model).__name__} that config.json describes; restore the config.json "
        "that belongs to these weights"
    )
