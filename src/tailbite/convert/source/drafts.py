"""Draft (MTP) layers. transformers builds none, so they are found by their names and packed uncalibrated."""

import re
from collections.abc import Mapping

import torch

from tailbite.checkpoint.draft_layer import AFTER_BLOCKS, APART
from tailbite.convert.source.layer import SourceLayer, stays_unpacked
from tailbite.convert.source.stored import STACKS, Rows, StoredTensors
from tailbite.errors import InputError

_COPIES = (".embed_tokens.weight", ".shared_head.head.weight")  # of the model's own tensors
_IN_BLOCK = re.compile(r".*?\.layers\.\d+(\..*)")


class Drafts:
    """Makes the drafts' tensors readable from `stored`, with stacked experts cut apart."""

    def __init__(self, stored: StoredTensors, model_type: str, found: Mapping[str, str]) -> None:
        """found: the stored name of each of the drafts' tensors, by the name that it would have in the model."""
        self.names: dict[str, str] = {}  # the output's name for each tensor
        self.covered = set(found.values())
        for own, name in sorted(found.items()):
            if name.endswith(_COPIES) or stored.is_scale(name):
                continue
            stored.adopt(own)
            self.names |= _cut(stored, own, name) if _is_stack(name, stored.meta(own)) else {own: name}
        self.layers: list[SourceLayer] = []
        for own, name in self.names.items():
            path, key, meta = own.removesuffix(".weight"), name.removesuffix(".weight"), stored.meta(own)
            if path != own and meta.dim() == 2 and not stays_unpacked(path, model_type):
                facts = f"{path}.bias" in self.names, ".experts." in path
                self.layers.append(SourceLayer(key, path, 0, meta.shape[0], meta.shape[1], *facts))

    def check_shapes(self, stored: StoredTensors, blocks: Mapping[str, torch.Tensor], hidden: int) -> None:
        """Each tensor must have the shape of its like in one of the model's blocks."""
        joint = {torch.Size([hidden, 2 * hidden])}
        shapes = {".fc.weight": joint, ".eh_proj.weight": joint}
        for name, meta in blocks.items():
            shapes.setdefault(_within_block(name), set()).add(meta.shape)
        for own, name in self.names.items():
            shape, wanted = stored.meta(own).shape, shapes.get(_within_block(own))
            if wanted and shape not in wanted:
                raise InputError(
                    f"tensor {name} of the draft layer has shape {list(shape)}, but config.json implies "
                    f"{list(min(wanted))}; restore the source model"
                )


def draft_tensors(unused: Mapping[str, str], model_type: str, block_paths: list[str]) -> dict[str, str]:
    """Those of the tensors without a place in the model that make up its draft layers."""
    starts: tuple[str, ...] = ("mtp.",) if model_type in APART else ()
    if model_type in AFTER_BLOCKS:
        joints = (name for name in unused if name.endswith(".eh_proj.weight"))
        starts = tuple({name.removesuffix("eh_proj.weight") for name in joints} - {f"{path}." for path in block_paths})
    return {own: name for own, name in unused.items() if own.startswith(starts)}


def _within_block(name: str) -> str:
    found = _IN_BLOCK.fullmatch(name)
    return found[1] if found else name.removeprefix("mtp")


def _is_stack(name: str, meta: torch.Tensor) -> bool:
    return meta.dim() == 3 and name.endswith(STACKS)


def _cut(stored: StoredTensors, own: str, name: str) -> dict[str, str]:
    count, rows, _ = stored.meta(own).shape
    spans = {"down": (0, rows)} if name.endswith("down_proj") else {"gate": (0, rows // 2), "up": (rows // 2, rows)}
    names = {}
    for number in range(count):
        for projection, span in spans.items():
            leaf = f"{number}.{projection}_proj.weight"
            stored.adopt_part(cut := f"{own.rpartition('.')[0]}.{leaf}", own, Rows(*span, expert=number))
            names[cut] = f"{name.rpartition('.')[0]}.{leaf}"
    return names
