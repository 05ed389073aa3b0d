"""The routed experts of a mixture, on trellis-coded weights."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import nn

from tailbite.errors import InputError, UnsupportedError
from tailbite.rowwise.reference import ACTIVATIONS, Activation, Norm
from tailbite.trellis.experts.cuda import MAX_EXPERTS
from tailbite.trellis.experts.ops import mix
from tailbite.trellis.experts.plain import Experts, Shared, Stack
from tailbite.trellis.linear.module import TrellisLinear
from tailbite.trellis.linear.packed_module import PackedModule, checked_input, refusing_gradient

_PROJECTIONS = ("gate", "up", "down")
_PARTS = ("trellis", "suh", "svh", "bias")
Activate = Activation | Callable[..., torch.Tensor]  # see `Experts`


def check_sizes(count: int, hidden: int, inner: int) -> None:
    if not 0 < count <= MAX_EXPERTS:
        raise UnsupportedError(f"a mixture has 1 to {MAX_EXPERTS} experts in a block, not {count}")
    if hidden % 4 or inner % 4:
        raise UnsupportedError(f"experts of {hidden} x {inner} are not supported: 4 must divide both sizes")


def check_routing(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> None:
    if ids.dim() != 2 or ids.shape != weights.shape or ids.shape[0] != x.shape[0] or not ids.shape[1]:
        shapes = f"{list(ids.shape)} and {list(weights.shape)}"
        raise InputError(f"the experts' ids and weights must both be [{x.shape[0]}, top_k], not {shapes}")
    if ids.dtype not in (torch.int32, torch.int64) or not weights.is_floating_point():
        raise InputError(f"ids must be int32 or int64 and weights floats, not {ids.dtype} and {weights.dtype}")
    if not x.device == ids.device == weights.device:
        raise InputError(f"the input is on {x.device}, ids on {ids.device} and weights on {weights.device}")


class Bank(PackedModule):
    """Experts that are coded alike, and so run in the same launches. The arguments are those of `Experts`."""

    on_host = False  # see `offload`
    numbers: torch.Tensor | None

    def __init__(self, stacks: Sequence[Stack], numbers: torch.Tensor | None = None) -> None:
        super().__init__()
        self.codebooks = tuple(stack.codebook for stack in stacks)
        for projection, stack in zip(_PROJECTIONS[-len(stacks) :], stacks, strict=True):
            for part in _PARTS:
                tensor = getattr(stack, part)
                self.register_buffer(f"{projection}_{part}", None if tensor is None else tensor.contiguous())
        self.register_buffer("numbers", numbers)

    def experts(self, inner: int, activation: Activate) -> Experts:
        tensors: list[Any] = list(self._buffers.values())
        *gate, up, down = map(Stack, tensors[0::4], tensors[1::4], tensors[2::4], self.codebooks, tensors[3::4])
        return Experts(gate[0] if gate else None, up, down, inner, activation, tensors[-1])

    def tensors(self) -> list[torch.Tensor]:
        """Those that have a first axis of experts."""
        return [tensor for name, tensor in self._buffers.items() if tensor is not None and name != "numbers"]

    def over(self, tensors: Sequence[torch.Tensor]) -> "Bank":
        """A bank of the same coding with other `tensors`, and no numbers."""
        given = iter(tensors)
        parts: list[Any] = [None if own is None else next(given) for own in list(self._buffers.values())[:-1]]
        return Bank(list(map(Stack, parts[0::4], parts[1::4], parts[2::4], self.codebooks, parts[3::4])))

    def mix(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, inner: int, activation: Activate,
        **options: Any,
    ) -> torch.Tensor:  # fmt: skip
        return mix(x, ids, weights, self.experts(inner, activation), **options)


def _stacked(layers: Sequence[TrellisLinear]) -> Stack:
    def stack(part: str) -> Any:
        if (first := getattr(layers[0], part)) is None:
            return None
        if first.is_meta:  # torch.stack takes a millisecond for each meta tensor
            return first.new_empty(len(layers), *first.shape)
        return torch.stack([getattr(layer, part) for layer in layers])

    return Stack(stack("trellis"), stack("suh"), stack("svh"), layers[0].codebook, stack("bias"))


class TrellisExperts(nn.Module):
    """MLPs, of which each row takes a few. It is called as transformers calls its experts; for inference only."""

    def __init__(self, banks: Sequence[Bank], hidden: int, inner: int, *, activation: str | Activate = "silu") -> None:
        super().__init__()
        if isinstance(activation, str):
            if activation not in ACTIVATIONS:
                raise UnsupportedError(f"experts have the activation {' or '.join(ACTIVATIONS)}, not {activation!r}")
            activation = Activation(activation)
        if isinstance(activation, Activation) and any(len(bank.codebooks) != activation.inputs + 1 for bank in banks):
            raise InputError(f"experts with {activation} have {activation.inputs + 1} layers each")
        self.banks = nn.ModuleList(banks)
        self.num_experts = banks[0].experts(inner, activation).known
        self.hidden, self.inner, self.activation = hidden, inner, activation
        check_sizes(self.num_experts, hidden, inner)

    @classmethod
    def of(cls, experts: Sequence[Sequence[TrellisLinear]], *, activation: str | Activate = "silu") -> Self:
        """From each expert's gate, if it has one, up and down layers, which are copied. Their formats may differ."""
        hidden, inner, count = experts[0][0].in_features, experts[0][0].out_features, len(experts[0])
        alike = defaultdict(list)
        for number, layers in enumerate(experts):
            shapes = [(layer.in_features, layer.out_features) for layer in layers]
            if count < 2 or shapes != [(hidden, inner), (hidden, inner), (inner, hidden)][-count:]:
                raise InputError(f"expert {number} must be gate, up and down layers of {hidden} x {inner}")
            alike[tuple((layer.bits, layer.codebook, layer.bias is None) for layer in layers)].append(number)
        banks = []
        for members in alike.values():
            stacks = [_stacked([experts[number][i] for number in members]) for i in range(count)]
            numbers = torch.full((len(experts),), -1, dtype=torch.int32, device="cpu")
            numbers[members] = torch.arange(len(members), dtype=torch.int32, device="cpu")
            banks.append(Bank(stacks, numbers.to(stacks[0].trellis.device) if len(alike) > 1 else None))
        return cls(banks, hidden, inner, activation=activation)

    def forward(self, x: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> torch.Tensor:
        """x [rows, hidden]; ids and weights [rows, top_k]. An id that names no expert adds nothing."""
        x, ids, weights = self.checked_input(x), top_k_index, top_k_weights
        check_routing(x, ids, weights)
        return refusing_gradient(self.mix(x, ids, weights), x, weights)

    def checked_input(self, x: torch.Tensor) -> torch.Tensor:
        if x.dim() != 2 or x.shape[1] != self.hidden:
            raise InputError(f"the experts take [rows, {self.hidden}], not {list(x.shape)}")
        return checked_input(x, next(self.buffers()).device)

    def each_bank(self) -> Iterator[Bank]:
        return iter(self.banks)  # type: ignore[arg-type]

    @property
    def on_host(self) -> bool:
        """Whether a card runs them from the host's memory. Only `mix` brings them there."""
        return any(bank.on_host for bank in self.banks)

    def stacks(self) -> list[Experts]:
        """Each bank, as the operator takes it."""
        return [bank.experts(self.inner, self.activation) for bank in self.each_bank()]

    def mix(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        *,
        norm: Norm | None = None,
        residual: torch.Tensor | None = None,
        trusted: bool = False,
        shared: Shared | None = None,
    ) -> torch.Tensor:
        """`experts_ops.mix` over all banks, with nothing checked."""
        for bank in self.each_bank():
            options = {"norm": norm, "residual": residual, "trusted": trusted, "shared": shared}
            residual = y = bank.mix(x, ids, weights, self.inner, self.activation, **options)
            shared = None
        return y

    def extra_repr(self) -> str:
        return f"experts={self.num_experts}, hidden={self.hidden}, inner={self.inner}, activation={self.activation}"
