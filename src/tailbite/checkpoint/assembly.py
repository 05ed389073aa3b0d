"""Reading the weights of a matched EXL3 checkpoint onto their devices, and making modules of them."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import nn

from tailbite.checkpoint.matching import ExpertBank, Matching
from tailbite.checkpoint.reader import Reader, Wanted
from tailbite.checkpoint.stored_layer import StoredLayer
from tailbite.trellis.experts.module import Bank, TrellisExperts
from tailbite.trellis.experts.plain import Stack
from tailbite.trellis.linear.module import MARKED_CODEBOOKS, TrellisLinear, marker_value
from tailbite.trellis.linear.tensors import check_marker, codebook_of, unpack_signs

_HOST = torch.device("cpu")
_DECODED = (".patch_embedder.input_proj",)  # the model's code looks at the `weight` of these small layers


def read_weights(
    matching: Matching, dtype: torch.dtype, device_of: Callable[[str], torch.device]
) -> tuple[dict[str, nn.Module], dict[str, torch.Tensor]]:
    """The modules of `matching.replaced` and the tensors of `matching.others`, each on the device of its name."""
    dense = [path for path, layers in matching.linears.items() if not all(map(matching.is_packed, layers))]
    with Reader(matching.files) as reader:
        # What may need a cast comes first, while its device has room for it in both types.
        names = [name for name in matching.others if name not in matching.zeros]
        stored = reader.read({name: Wanted(matching.names[name], device_of(name)) for name in names})
        stored |= {name: torch.zeros_like(matching.others[name], device=device_of(name)) for name in matching.zeros}
        others = {name: stored.pop(name).to(wanted.dtype) for name, wanted in matching.others.items()}
        modules = _read_modules(reader, matching, {path: device_of(path) for path in dense}, dtype)
        packed = {path: device_of(path) for path in matching.replaced if path not in modules}
        return modules | _read_modules(reader, matching, packed, dtype), others


def empty_module(matching: Matching, path: str, dtype: torch.dtype) -> nn.Module:
    """What takes the place of the module at `path`, on the meta device."""
    tensors = {}
    for name, (stored, _) in _wanted(matching, path, _HOST).items():
        if isinstance(stored, str):
            tensors[name] = matching.files.meta[stored]
        else:
            tensors[name] = (first := matching.files.meta[stored[0]]).new_empty(len(stored), *first.shape)
    return _module(matching, path, tensors, dtype)


def _read_modules(
    reader: Reader, matching: Matching, devices: Mapping[str, torch.device], dtype: torch.dtype
) -> dict[str, nn.Module]:
    wanted = {path: _wanted(matching, path, device) for path, device in devices.items()}
    stored = reader.read({name: each for own in wanted.values() for name, each in own.items()})
    return {path: _module(matching, path, {n: stored.pop(n) for n in own}, dtype) for path, own in wanted.items()}


def _wanted(matching: Matching, path: str, device: torch.device) -> dict[str, Wanted]:
    """A module's tensors by the model's names. A stack of experts' tensors goes by the name of its first."""
    wanted, names = {}, matching.names

    def suffixes(layer: StoredLayer) -> Iterable[tuple[str, torch.device]]:
        return ((each, _HOST if each in MARKED_CODEBOOKS else device) for each in matching.suffixes(layer))

    for layer in () if path in matching.banks else matching.replaced[path]:
        for suffix, place in suffixes(layer):
            wanted[f"{layer.key}.{suffix}"] = Wanted(names[f"{layer.key}.{suffix}"], place)
    for layers in (layers for bank in matching.banks.get(path, ()) for layers in bank.projections):
        for suffix, place in suffixes(layers[0]):
            wanted[f"{layers[0].key}.{suffix}"] = Wanted([names[f"{each.key}.{suffix}"] for each in layers], place)
    return wanted


def _module(matching: Matching, path: str, tensors: Mapping[str, torch.Tensor], dtype: torch.dtype) -> nn.Module:
    if path in matching.banks:
        form = matching.forms[path]
        banks = [_bank(bank, form.members, tensors, matching.expert_divisor) for bank in matching.banks[path]]
        return TrellisExperts(banks, form.hidden, form.inner, activation=form.activation or form.activate)
    parts = [layer.read(tensors, dtype) for layer in matching.replaced[path]]
    module = matching.joined(path, parts)
    return _decoded(module, dtype) if path.endswith(_DECODED) and isinstance(module, TrellisLinear) else module


def _decoded(layer: TrellisLinear, dtype: torch.dtype) -> nn.Linear:
    dense = nn.Linear(layer.in_features, layer.out_features, bias=layer.bias is not None, device="meta", dtype=dtype)
    if not layer.trellis.is_meta:
        weight = layer.weight_matrix(dtype)[: layer.in_features, : layer.out_features]
        dense.weight = nn.Parameter(weight.T.contiguous())
        if layer.bias is not None:
            dense.bias = nn.Parameter(layer.bias[: layer.out_features].to(dtype))
    return dense.requires_grad_(False)


def _bank(bank: ExpertBank, count: int, tensors: Mapping[str, torch.Tensor], divisor: int) -> Bank:
    *firsts, down = (_stack(layers, tensors) for layers in bank.projections)
    if divisor != 1:  # undone after the product of gate and up, which it keeps within fp16
        down = down._replace(svh=down.svh * divisor)
    if len(bank.members) == count:
        return Bank([*firsts, down])
    places = {number: place for place, number in enumerate(bank.members)}
    numbers = [places.get(number, -1) for number in range(count)]
    return Bank([*firsts, down], torch.tensor(numbers, dtype=torch.int32, device=down.trellis.device))


def _stack(layers: list[StoredLayer], tensors: Mapping[str, torch.Tensor]) -> Stack:
    key = layers[0].key
    codebook = codebook_of(key, tensors)
    if codebook in MARKED_CODEBOOKS and not (markers := tensors[f"{key}.{codebook}"]).is_meta:
        for index, value in enumerate(markers.flatten().tolist()):
            if value != marker_value(codebook):
                check_marker(layers[index].key, codebook, markers[index])

    def factors(name: str) -> torch.Tensor:
        if f"{name}h" in tensors:
            return tensors[f"{name}h"]
        return unpack_signs(name, tensors[name].flatten()).view(len(layers), -1)

    suh, svh = factors(f"{key}.su"), factors(f"{key}.sv")
    return Stack(tensors[f"{key}.trellis"], suh, svh, codebook, tensors.get(f"{key}.bias"))
