"""What a loaded model needs of its folder to see images: the image processor, and a tower that it was built without."""

from typing import Any

import torch
from torch import nn
from transformers import AutoModel, PreTrainedModel

from tailbite.checkpoint.files import first_line, read_json
from tailbite.checkpoint.folder import Checkpoint
from tailbite.checkpoint.loading import fill, weight_bytes
from tailbite.checkpoint.matching import Matching
from tailbite.checkpoint.placement import Placement, check_fits
from tailbite.checkpoint.skeleton import empty_model
from tailbite.errors import InputError

_PREFIX = "model.visual."  # of the tower's tensors in Qwen3.5


def image_processor(checkpoint: Checkpoint) -> Any:
    """The one on Pillow, so that an image gives the same pixels with and without torchvision."""
    # In transformers 5.17 the name at the top of the package is a stub unless torchvision is installed.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    files = [checkpoint.folder / name for name in ("processor_config.json", "preprocessor_config.json")]
    if not [read_json(file) for file in files if file.is_file()]:
        raise InputError(f"{files[1]} is missing, and images need it; copy it from the source model")
    try:
        return AutoImageProcessor.from_pretrained(checkpoint.folder, backend="pil", trust_remote_code=False)
    except Exception as error:  # a bad field raises errors of many kinds
        raise InputError(
            f"the image processor in {checkpoint.folder} cannot be read ({first_line(error):.200}); restore its file"
        ) from error


class StoredTower:
    """Checked when it is made, and read when it is first needed: those who never show an image do not pay for it."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self._checkpoint, self._dtype = checkpoint, dtype
        self.nbytes = weight_bytes(checkpoint, dtype, _PREFIX)
        if not self.nbytes or not hasattr(checkpoint.config, "vision_config"):
            raise InputError(f"{checkpoint.folder} has no tower for images; give it text alone")
        self._matched()

    def read(self, device: torch.device) -> nn.Module:
        check_fits("the weights of the tower for images", self.nbytes, device)
        tower, matching = self._matched()
        fill(tower, matching, Placement(device), self._dtype)
        return tower.to(device).eval().requires_grad_(False)

    def _matched(self) -> tuple[PreTrainedModel, Matching]:
        tower = empty_model(self._checkpoint.config.vision_config, self._dtype, AutoModel)
        tensors = self._checkpoint.tensors
        names = {name.removeprefix(_PREFIX): name for name in tensors if name.startswith(_PREFIX)}
        return tower, Matching(tower, tensors, names)
