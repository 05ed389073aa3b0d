"""Finding a LoRA adapter as peft saves it, and checking it against a model before any weight is read."""

import logging
import os
import re
from pathlib import Path

import torch
from transformers import AutoModel, PreTrainedConfig

from tailbite.checkpoint import hub
from tailbite.checkpoint.files import TensorFiles, user_path
from tailbite.checkpoint.folder import is_hub_id
from tailbite.checkpoint.lora_fit import Fit
from tailbite.checkpoint.lora_settings import LoraSettings
from tailbite.checkpoint.skeleton import empty_model
from tailbite.errors import InputError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PEFT = "base_model.model."
_TOWER = re.compile(r"(?:model\.)?(visual|(?:embed_)?(?:vision|audio)\w*|multi_modal_projector)\.")


def find_adapter(adapter: str | os.PathLike[str]) -> Path:
    """The folder of a local adapter, or of a hub id (`owner/name` or `owner/name@revision`), downloaded if need be."""
    if not isinstance(adapter, str | os.PathLike):
        raise InputError(f"lora must be one folder or hub id, not {adapter!r:.80}")
    name, folder = os.fspath(adapter), user_path(adapter)
    if folder.is_file():
        raise InputError(f"{folder} is a file; give the folder that holds the adapter's {CONFIG}")
    if is_hub_id(adapter):
        folder = hub.fetch(name, [CONFIG, WEIGHTS, "README.md"], ["*/*"])
    elif not (name and folder.is_dir()):
        raise InputError(f"no adapter at '{name}': give an existing folder or a hub id such as owner/name")
    if not (folder / CONFIG).is_file():
        inside = sorted(folder.glob(f"[!.]*/{CONFIG}"))
        mend = f", but {inside[-1].parent} has; give that folder" if inside else "; give a folder that peft has saved"
        raise InputError(f"{name} has no {CONFIG}{mend}")
    if not (folder / WEIGHTS).is_file():
        raise InputError(
            f"{name} has no {WEIGHTS}, and pickled weights such as adapter_model.bin are not read; save the adapter "
            "again with peft"
        )
    return folder


class Adapter:
    """An adapter that fits the model of `config`. `tower` is its part for a tower that is read at the first image."""

    def __init__(self, adapter: str | os.PathLike[str], config: PreTrainedConfig) -> None:
        folder = find_adapter(adapter)
        settings, tensors = LoraSettings(folder / CONFIG), TensorFiles([folder / WEIGHTS])
        model = empty_model(config, torch.float32)
        built = {path.rpartition(".")[2] for path, _ in model.named_modules()}
        own, late, unread, prefix = [], [], [], ""
        for name in tensors:
            tower = _TOWER.match(name.removeprefix(_PEFT))
            if not tower or tower[1] in built:
                own.append(name)
            elif tower[1] == "visual" and hasattr(config, "vision_config"):
                late.append(name)
                prefix = tower[0]
            else:
                unread.append(name)
        self.model, self.tower = Fit(model, settings, tensors, {name: name.removeprefix(_PEFT) for name in own}), None
        self.model.check_depth()
        if late:
            names = {name: name.removeprefix(_PEFT).removeprefix(prefix) for name in late}
            self.tower = Fit(
                empty_model(config.vision_config, torch.float32, AutoModel), settings, tensors, names, prefix
            )
        if not (self.model.pieces or late):
            raise InputError(f"{folder / WEIGHTS} has no LoRA tensors for this model; save the adapter again")
        if unread:
            logging.getLogger("tailbite").warning(
                "%d tensors of the adapter in %s, such as %s, are not used: this model does not have that tower",
                len(unread), folder, unread[0],
            )  # fmt: skip
