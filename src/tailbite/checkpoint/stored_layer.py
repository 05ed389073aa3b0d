"""One matrix of an EXL3 checkpoint, packed or not, and the module that is made of it."""

from collections.abc import Container, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from tailbite.checkpoint.unused import MEND
from tailbite.errors import InputError, UnsupportedError
from tailbite.trellis.embedding import TrellisEmbedding
from tailbite.trellis.format.rotation import padded
from tailbite.trellis.linear.module import TrellisLinear
from tailbite.trellis.linear.tensors import SUFFIXES, read_layer

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_PACKED = tuple(suffix for suffix in SUFFIXES if suffix != "scale")


@dataclass(frozen=True)
class StoredLayer:
    """One matrix of the checkpoint, with the true sizes that the model gives it."""

    key: str
    inputs: int
    outputs: int
    has_bias: bool

    def suffixes(self, stored: Container[str]) -> list[str]:
        """Of the suffixes that are stored under its key, those that are read."""
        is_dense = "weight" in stored and "trellis" not in stored
        return [suffix for suffix in (("weight", "bias") if is_dense else _PACKED) if suffix in stored]

    def read(self, tensors: Mapping[str, torch.Tensor], dtype: torch.dtype) -> nn.Module:
        if f"{self.key}.trellis" not in tensors and f"{self.key}.weight" not in tensors:
            raise InputError(f"tensor {self.key}.trellis (or .weight) is missing; {MEND}")
        if self.has_bias != (f"{self.key}.bias" in tensors):
            raise InputError(f"tensor {self.key}.bias is {'missing' if self.has_bias else 'not expected'}; {MEND}")
        return self._packed(tensors) if f"{self.key}.trellis" in tensors else self._dense(tensors, dtype)

    def _packed(self, tensors: Mapping[str, torch.Tensor]) -> TrellisLinear:
        return read_layer(self.key, tensors, in_features=self.inputs, out_features=self.outputs)

    def _dense(self, tensors: Mapping[str, torch.Tensor], dtype: torch.dtype) -> nn.Linear:
        layer = nn.Linear(self.inputs, self.outputs, bias=f"{self.key}.bias" in tensors, device="meta")
        for name, parameter in list(layer.named_parameters()):
            stored = tensors[f"{self.key}.{name}"]
            check_tensor(f"{self.key}.{name}", stored, parameter, may_be_padded=True)
            cut = stored[tuple(slice(size) for size in parameter.shape)]
            setattr(layer, name, nn.Parameter(cut.to(dtype).contiguous(), requires_grad=False))
        return layer


@dataclass(frozen=True)
class StoredEmbedding(StoredLayer):
    """A quantized table of `inputs` tokens, whose rows the model multiplies by `scale`."""

    scale: float

    @classmethod
    def of(cls, path: str, module: nn.Embedding) -> "StoredEmbedding":
        scale = 1.0 if type(module) is nn.Embedding else getattr(module, "scalar_embed_scale", None)
        if scale is None or len(module.state_dict()) != 1 or module.max_norm is not None:
            raise UnsupportedError(
                f"{path} is quantized, which a {type(module).__name__} cannot be; convert with it at 16 bits"
            )
        return cls(path, module.num_embeddings, module.embedding_dim, False, scale)

    def suffixes(self, stored: Container[str]) -> list[str]:
        return [suffix for suffix in ("trellis", "signs") if suffix in stored]

    def read(self, tensors: Mapping[str, torch.Tensor], dtype: torch.dtype) -> nn.Module:
        if f"{self.key}.signs" not in tensors:
            raise InputError(f"tensor {self.key}.signs is missing; {MEND}")
        trellis, signs = tensors[f"{self.key}.trellis"], tensors[f"{self.key}.signs"]
        try:
            table = TrellisEmbedding(trellis, signs, self.outputs, dtype=dtype, scale=self.scale)
        except InputError as error:
            raise InputError(f"{self.key}: {error}; {MEND}") from None
        if table.num_embeddings != self.inputs:
            raise InputError(f"tensor {self.key}.trellis has {table.num_embeddings} rows, not {self.inputs}; {MEND}")
        return table


def check_tensor(name: str, stored: torch.Tensor, wanted: torch.Tensor, *, may_be_padded: bool = False) -> None:
    fits = stored.dim() == wanted.dim() and all(
        size == true or (may_be_padded and size == padded(true))
        for size, true in zip(stored.shape, wanted.shape, strict=True)
    )
    if not fits:
        raise InputError(f"tensor {name} has shape {tuple(stored.shape)}, not {tuple(wanted.shape)}; {MEND}")
    if stored.dtype != wanted.dtype and not (stored.dtype in _FLOATS and wanted.is_floating_point()):
        raise InputError(f"tensor {name} has type {stored.dtype}, not {wanted.dtype}; {MEND}")
