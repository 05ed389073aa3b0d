"""Which device each block of a model lies on, and the hooks that carry activations from one to the next.

Only blocks are spread. The embedding, the final norm and the head stay together on the model's own device, so tied
weights need no copy and logits come back where the tokens went in.
"""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from tailbite.errors import CapacityError, InputError
from tailbite.runtime.device import free_bytes, resolve_device, usable_gpus

Device = str | int | torch.device
DeviceMap = Device | Sequence[Device] | Mapping[str, Device]
Request = list[torch.device] | dict[str, torch.device]

FILL = 0.85  # of a GPU's free memory, before blocks spill to the CPU; the cache and the activations need the rest


def device_of(module: nn.Module) -> torch.device:
    """Of the tensor that lies nearest to its top."""
    modules = [module]
    for each in modules:
        for tensor in itertools.chain(each._parameters.values(), each._buffers.values()):
            if tensor is not None:
                return tensor.device
        modules += [child for child in each._modules.values() if child is not None]
    raise InputError(f"{type(module).__name__} has no weights")


def module_bytes(module: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def check_fits(what: str, needed: int, *devices: torch.device) -> None:
    if needed > sum(free := list(map(free_bytes, devices))):
        have = f"{' and '.join(map(str, devices))} {'has' if len(devices) == 1 else 'have'}"
        each = f" ({' and '.join(f'{size / 1e9:,.2f}' for size in free)})" if len(devices) > 1 else ""
        raise CapacityError(
            f"{what} need {needed / 1e9:,.2f} GB, but {have} {sum(free) / 1e9:,.2f} GB free{each}; "
            "use a smaller model, fewer bits, another device or more of them in a device map"
        )


@dataclass(frozen=True)
class Placement:
    home: torch.device
    blocks: dict[str, torch.device] = field(default_factory=dict)

    def __getitem__(self, name: str) -> torch.device:
        """The device of a module or a tensor."""
        return self.blocks.get(enclosing(name, self.blocks), self.home)

    def read_to(self, name: str) -> torch.device:
        """Where it is to lie before `apply`."""
        return self[name]

    def apply(self, model: PreTrainedModel) -> None:
        """Moves whatever is not yet in its place, and joins the blocks if they lie apart."""
        self._move(model, "")
        if set(self.blocks.values()) <= {self.home}:
            return
        for path in self.blocks:
            block = model.get_submodule(path)
            block.register_forward_pre_hook(_fetch_inputs, with_kwargs=True)
        block.register_forward_hook(_ReturnHome(model.get_input_embeddings()))
        model.hf_device_map = {name: _hub_name(device) for name, device in {"": self.home, **self.blocks}.items()}

    def _move(self, module: nn.Module, path: str) -> None:
        if path in self.blocks or not self.blocks:
            module.to(self[path])
            return
        module._apply(lambda tensor: tensor.to(self.home), recurse=False)
        for name, child in module.named_children():
            self._move(child, f"{path}.{name}".removeprefix("."))


def enclosing(name: str, paths: Mapping[str, Any]) -> str:
    """The longest of `paths` that is the module or tensor `name` or holds it; else the model's own path, ''."""
    while name and name not in paths:
        name = name.rpartition(".")[0]
    return name


def _hub_name(device: torch.device) -> int | str:
    return device.index if device.type == "cuda" else device.type


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if type(value) in (tuple, list):
        return type(value)(_moved(item, device) for item in value)
    return value


def _fetch_inputs(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    device = device_of(block)
    return _moved(args, device), {name: _moved(value, device) for name, value in kwargs.items()}


@dataclass(frozen=True)
class _ReturnHome:
    resident: nn.Module  # asked at each call, since the whole model may be moved later

    def __call__(self, block: nn.Module, args: Any, output: Any) -> Any:
        return _moved(output, device_of(self.resident))


def requested(device: Device | None, device_map: DeviceMap | None) -> Request:
    """The user's choice, checked: devices to share the blocks among, or the devices of named modules."""
    if device_map is None:
        return [resolve_device(device)]
    if device is not None:
        raise InputError("give device or device_map, not both")
    if isinstance(device_map, Mapping):
        named = {name: _resolved(place) for name, place in device_map.items()}
        return named if "" in named else {"": resolve_device(None)} | named
    if isinstance(device_map, str) and device_map.strip().lower() == "auto":
        device_map = usable_gpus() or ["cpu"]
    elif isinstance(device_map, str):
        device_map = device_map.split(",")
    devices = [_resolved(place) for place in (device_map if isinstance(device_map, Sequence) else [device_map])]
    if not devices or len(set(devices)) < len(devices):
        raise InputError(f"device_map must name at least one device, and each once, not {list(map(str, devices))}")
    return devices


def _resolved(place: Any) -> torch.device:
    if isinstance(place, str) and place.strip().isdecimal():
        place = int(place)
    if not isinstance(place, Device) or place in ("disk", "balanced", "balanced_low_0", "sequential"):
        raise InputError(f"{place!r} cannot be in a device_map: use auto, or devices such as cuda:0 and cpu")
    return resolve_device(place)


def place(what: str, sizes: Mapping[str, int], request: Request, keep_free: int | None = None) -> Placement:
    """`sizes` has the bytes of each block by its path, and under '' those of the rest. Refuses what does not fit."""
    blocks = {path: size for path, size in sizes.items() if path}
    if isinstance(request, dict):
        for name in request:
            if name not in sizes:
                first = next(iter(blocks))
                raise InputError(
                    f"device_map names {name!r}; its keys are blocks, as in {first!r}, and '' for the rest"
                )
        placement = Placement(request[""], {path: request.get(path, request[""]) for path in blocks})
    else:
        check_fits(what, sum(sizes.values()), *request)
        free = {device: free_bytes(device) for device in request}
        placement = Placement(request[0], share_blocks(blocks, sizes[""], free, keep_free))
    needed: Counter[torch.device] = Counter()
    for path, size in sizes.items():
        needed[placement[path]] += size
    for device, size in needed.items():
        check_fits(f"{what} that go to {device}", size, device)
    return placement


def share_blocks(
    blocks: dict[str, int], rest: int, memory: Mapping[torch.device, int], keep_free: int | None = None
) -> dict[str, torch.device]:
    """Runs of blocks in proportion to the GPUs' room, so that the cache, which follows its blocks, fills them alike."""
    devices, free = list(memory), [size - (0 if index else rest) for index, size in enumerate(memory.values())]
    room = [
        0.0 if device.type == "cpu" else max(0, FILL * size if keep_free is None else size - keep_free)
        for device, size in zip(devices, free, strict=True)
    ]
    left = sum(blocks.values())
    for index, device in enumerate(devices):
        if device.type == "cpu":
            room[index] = max(0, min(left - sum(room), free[index]))
    placed, index, used = {}, 0, 0
    for path, size in blocks.items():
        while index + 1 < len(devices):
            has_its_share = (used + size / 2) * sum(room[index:]) > left * room[index]
            if used + size <= free[index] and not (has_its_share and left - used <= sum(free[index + 1 :])):
                break
            index, left, used = index + 1, left - used, 0
        placed[path], used = devices[index], used + size
    return placed
