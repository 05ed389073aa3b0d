"""Embeddings of an fp32 model that stay in their stored 16 bits, since a row is as exact when it is widened alone."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from tailbite.checkpoint.files import TensorFiles
from tailbite.checkpoint.naming import stored_names
from tailbite.runtime import recording
from tailbite.trellis.linear.low_rank import AdaptedEmbedding


class NarrowEmbedding(nn.Embedding):
    """What a model's own embedding is turned into, with the buffer `table` in place of its weight.

    Whatever needs the weight itself turns the module back, for good. So nobody is ever handed a table of another
    type than the model's, or a copy that the model would not follow.
    """

    _own_class: type[nn.Embedding]

    @classmethod
    def take_over(cls, module: Any) -> None:
        module.register_buffer("table", module._parameters.pop("weight").data, persistent=False)
        module._own_class, module.__class__ = type(module), cls

    def forward(self, ids: Tensor) -> Tensor:
        look_up = partial(_rows, self, ids)  # run whole, so that a replay sees if the module has been turned back
        return look_up() if torch.compiler.is_compiling() else recording.whole(look_up)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self._widened().weight

    def _widened(self) -> Any:
        with torch.inference_mode(False):
            self._parameters["weight"] = nn.Parameter(self.get_buffer("table").float(), requires_grad=False)
        self.__class__ = vars(self).pop("_own_class")
        del self.table
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        sample = torch.zeros(1, dtype=torch.float32, device="cpu")
        return self if fn(sample) is sample and not sample.is_shared() else self._widened()._apply(fn, recurse)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._widened()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._widened()._load_from_state_dict(*args, **kwargs)


def _rows(module: Any, ids: Tensor) -> Tensor:
    if (table := module._buffers.get("table")) is None:
        return module.forward(ids)
    rows = functional.embedding(ids, table).float()
    return rows * module.embed_scale if "embed_scale" in module._buffers else rows


def weight_like(embedding: Any) -> Tensor:
    """A tensor with the device, the type and the width of any embedding's weight. A narrow one stays as it is."""
    if isinstance(embedding, AdaptedEmbedding):
        return weight_like(embedding.base)
    if isinstance(embedding, NarrowEmbedding):
        return torch.empty(0, embedding.embedding_dim, dtype=torch.float32, device="cpu")
    return embedding.weight


def narrow_tables(model: PreTrainedModel, files: TensorFiles) -> dict[str, str]:
    """For an empty model in fp32: the stored name of each weight that can stay narrow, by the model's name for it."""
    others = (module for module in model.modules() if not isinstance(module, nn.Linear | nn.Embedding))
    if not any(each.dim() == 1 for module in others for each in module.parameters(recurse=False)):
        return {}  # transformers reads a model's type and device from a parameter, and OLMo's norms have none
    names = stored_names(model, files)
    shared = {
        source
        for name, source in model.all_tied_weights_keys.items()
        if name not in names and f"{name.removesuffix('weight')}trellis" not in names
    }
    tables = (f"{path}.weight" for path, module in model.named_modules() if _only_looks_up(module))
    stored = {name: names[name] for name in tables if name in names and name not in shared}
    return {name: own for name, own in stored.items() if files.meta[own].dtype in (torch.float16, torch.bfloat16)}


def _only_looks_up(module: nn.Module) -> bool:
    """And perhaps multiplies by a scale, as Gemma's does."""
    is_scaled = hasattr(module, "scalar_embed_scale") and "embed_scale" in module._buffers
    is_known = type(module) is nn.Embedding or (isinstance(module, nn.Embedding) and is_scaled)
    return is_known and module.max_norm is None and len(module.state_dict()) == 1
