"""Matching an unpacked checkpoint to a model by its headers, before transformers' loader takes memory."""

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from tailbite.checkpoint.files import FLOATS, TensorFiles
from tailbite.checkpoint.unused import MEND, dropped, no_place
from tailbite.errors import InputError

_LEFT_TO_THE_LOADER = 2**24  # missing weights that it may make up, and then reports by name


def check_unpacked(model: PreTrainedModel, files: TensorFiles) -> list[str]:
    """Refuse tensors that `model`, which is on the meta device, would drop, and sizes that `files` cannot fill.

    Returns the tensors that it may leave unread.
    """
    steps, wanted = get_model_conversion_mapping(model), model.state_dict()
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    unread, matched = {}, set()
    for name, stored in files.meta.items():
        if name.endswith(".weight") and stored.dtype not in FLOATS:
            raise InputError(f"tensor {name} has type {stored.dtype}, not a float of 16 bits or more; {MEND}")
        own, is_converted = rename_source_key(name, renamings, converters, model.base_model_prefix, wanted)
        if own not in wanted and name in wanted:
            own, is_converted = name, None
        if own not in wanted:
            unread[own] = name
        elif not is_converted:
            matched.add(own)
            if stored.shape != wanted[own].shape:
                shapes = f"{tuple(stored.shape)}, not {tuple(wanted[own].shape)} as config.json implies"
                raise InputError(f"tensor {name} has shape {shapes}; {MEND}")
    if unused := dropped(model, list(unread)):
        raise no_place(model, unread[unused[0]])
    # Tensors that the loader stacks, joins or splits are compared by their sum.
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    if sum(sizes.values()) > sum(stored.numel() for stored in files.meta.values()) + _LEFT_TO_THE_LOADER:
        name = max(sorted(sizes.keys() - matched), key=sizes.__getitem__)
        raise InputError(f"tensor {name} is missing, or smaller than config.json implies; {MEND}")
    return sorted(unread.values())
