"""A model's linear layers, to be loaded, calibrated and converted one at a time."""

import os
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn
from torch.nn import functional

from tailbite.checkpoint.folder import Checkpoint
from tailbite.checkpoint.naming import Part, linear_parts
from tailbite.checkpoint.skeleton import empty_model
from tailbite.compat.exllamav3.tiles import read_format
from tailbite.convert.rounding.hessian import Hessian
from tailbite.convert.rounding.matrix import DAMPING, quantize_matrix
from tailbite.errors import InputError, UnsupportedError
from tailbite.runtime.device import resolve_device
from tailbite.trellis.format.packing import check_rate
from tailbite.trellis.format.rotation import padded
from tailbite.trellis.linear.module import TrellisLinear
from tailbite.trellis.linear.tensors import read_layer

# For each projection: the label of its input, and the type of its output.
_ROLES = {
    "q_proj": ("block.attn.input", torch.float16),
    "k_proj": ("block.attn.input", torch.float16),
    "v_proj": ("block.attn.input", torch.float16),
    "o_proj": ("block.attn.o", torch.float32),
    "gate_proj": ("block.mlp.input", torch.float32),
    "up_proj": ("block.mlp.input", torch.float32),
    "down_proj": ("block.mlp.down", torch.float32),
    "lm_head": ("block", torch.float16),
}


@dataclass(frozen=True)
class Config:
    checkpoint: Checkpoint

    @classmethod
    def from_directory(cls, directory: str | os.PathLike[str], **options: Any) -> Self:
        if options:
            raise UnsupportedError(f"Config.from_directory has no option {min(options)!r} here; leave it out")
        return cls(Checkpoint(directory))


class Model:
    def __init__(self, config: Config) -> None:
        self.config = config
        model = empty_model(config.checkpoint.config, torch.float16)
        owners = {id(parameter): name for name, parameter in model.named_parameters()}  # a tied head's is the embedding
        self._linears = {
            part.key: Linear(config.checkpoint, part, path, module, owners[id(module.weight)])
            for path, module in model.named_modules()
            if isinstance(module, nn.Linear)
            for part in linear_parts(model, path)
        }

    @classmethod
    def from_config(cls, config: Config, component: str = "text") -> Self:
        if component != "text":
            raise UnsupportedError(f"only the component 'text' can be opened, not {component!r}")
        return cls(config)

    def find_module(self, key: str) -> "Linear":
        """A linear layer, by the prefix of its tensors. KeyError for anything else."""
        return self._linears[key]


@dataclass
class _Capture:
    owner: "Linear"  # of the layers that share an input, only the first counts it
    hessian: Hessian


@dataclass
class _Plain:
    weight: torch.Tensor  # fp16 [k, n]
    bias: torch.Tensor | None

    def get_weight_tensor(self) -> torch.Tensor:
        return self.weight

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.is_cuda:
            return functional.linear(x, self.weight.T, self.bias)
        y = x.float() @ self.weight.float()  # most CPUs emulate fp16 products, slowly
        return y if self.bias is None else y + self.bias


@dataclass
class _Packed:
    layer: TrellisLinear

    def get_weight_tensor(self) -> torch.Tensor:
        return self.layer.weight_matrix(torch.float16)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(x)


class Linear:
    """One layer at its padded sizes. `inner` holds its weights between `load` and `unload`."""

    def __init__(self, checkpoint: Checkpoint, part: Part, path: str, module: nn.Linear, weight_name: str) -> None:
        self.key = part.key
        self.in_features, self.out_features = padded(module.in_features), padded(part.stop - part.start)
        self.qmap, self.out_dtype = _ROLES.get(part.key.rpartition(".")[2], (part.key, torch.float16))
        self.inner: _Plain | _Packed | None = None
        self.device: torch.device | None = None
        self._tensors, self._part, self._module = checkpoint.tensors, part, module
        self._weight_name = f"{path}.weight" if f"{path}.weight" in self._tensors else weight_name
        self._bias_name = f"{path}.bias"

    def load(self, device: str | torch.device) -> None:
        target = resolve_device(device)
        if f"{self.key}.trellis" in self._tensors:
            layer = read_layer(self.key, self._tensors, in_features=self.in_features, out_features=self.out_features)
            self.inner = _Packed(layer.to(target))
        else:
            weight = self._read(self._weight_name, self._module.weight, target)
            bias = None if self._module.bias is None else self._read(self._bias_name, self._module.bias, target)
            self.inner = _Plain(weight.T, bias)
        self.device = target

    def unload(self) -> None:
        self.inner = self.device = None

    def prepare_for_device(self, x: torch.Tensor, params: dict[str, Any]) -> torch.Tensor:
        self._loaded()
        return x.to(self.device)

    def forward(self, x: torch.Tensor, params: dict[str, Any], out_dtype: torch.dtype | None = None) -> torch.Tensor:
        """x: fp16 [..., in_features]. Adds x to the Hessian at `params["capture"][qmap]`, if there is a capture."""
        inner = self._loaded()
        if x.shape[-1:] != (self.in_features,) or x.dtype != torch.float16:
            raise InputError(f"{self.key} takes float16 [..., {self.in_features}], not {x.dtype} {list(x.shape)}")
        if (capture := params.get("capture")) is not None:
            if self.qmap not in capture:
                capture[self.qmap] = _Capture(self, Hessian(self.in_features, x.device))
            if capture[self.qmap].owner is self:
                capture[self.qmap].hessian.add(x[x.isfinite().all(-1)])
        return inner.forward(x).to(out_dtype or self.out_dtype)

    def convert_exl3(
        self,
        H_data: _Capture,
        quant_args: dict[str, Any],
        progress_str: str | None = None,
        return_weight_q: bool = False,
    ) -> float | tuple[float, torch.Tensor]:
        """Replace `inner` by its quantized form. Returns the proxy error, and if asked the fp32 [k, n] result."""
        inner, (bits, codebook) = self._loaded(), read_format(quant_args)
        check_rate(bits, codebook)
        if not isinstance(inner, _Plain):
            raise InputError(f"{self.key} is already quantized; load it from the original model")
        if quant_args.get("apply_out_scales") is False:
            raise UnsupportedError("output scales cannot be turned off; set apply_out_scales to None or True")
        if H_data.owner.in_features != self.in_features:
            raise InputError(f"H_data was captured for {H_data.owner.key}, whose input is not that of {self.key}")
        if not inner.weight.isfinite().all():
            raise InputError(f"the weights of {self.key} are not finite in fp16; use tailbite.quantize")
        worker = resolve_device((quant_args.get("devices") or [self.device])[0])
        result = quantize_matrix(
            inner.weight.to(worker),
            H_data.hessian.mean().to(worker),
            bits,
            codebook,
            seed=quant_args.get("seed") or 0,
            damping=quant_args.get("sigma_reg", DAMPING),
        )
        quant_args["apply_out_scales"] = True
        self.inner = _Packed(result.layer(inner.bias).to(self.device))
        return (result.error, self.inner.layer.weight_matrix()) if return_weight_q else result.error

    def _loaded(self) -> _Plain | _Packed:
        if self.inner is None:
            raise InputError(f"{self.key} is not loaded; call its load(device) first")
        return self.inner

    def _read(self, name: str, like: torch.Tensor, device: torch.device) -> torch.Tensor:
        """This layer's rows of a stored weight or bias, in fp16 and padded."""
        if name not in self._tensors:
            raise InputError(f"tensor {name} is missing; restore the model")
        stored = self._tensors[name]
        if list(stored.shape) not in (list(like.shape), [padded(size) for size in like.shape]):
            raise InputError(f"tensor {name} has shape {list(stored.shape)}, not {list(like.shape)}; restore the model")
        rows = stored[self._part.start : self._part.stop].to(device).half()
        margins = [margin for size in reversed(rows.shape) for margin in (0, padded(size) - size)]
        return functional.pad(rows, margins)
