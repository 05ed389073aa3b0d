"""Calling the parts of a transformers model one at a time, whatever the architecture."""

from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from tailbite.convert.source.layer import SourceLayer
from tailbite.convert.source.model import Source
from tailbite.convert.source.passed import TokenInputs

_SAMPLE_TOKENS = 8  # enough for DeepSeek-V4 to compress some, and so to call its indexer
_HUGE = 2.0**16  # times the largest number that a block puts out
LOGITS_AT_ONCE = {"cpu": 2**24, "cuda": 2**27}  # more on a GPU, where every piece decodes packed layers anew
_SHARED_KEYS = "shared_kv_states"  # in which Gemma 4's blocks leave their keys and values for later ones
_CHOSEN_KEYS = "prev_topk_indices"  # in which a block of GLM-5 gets the keys that an earlier one's indexer chose
_TABLES = "attention_mask", "position_embeddings"  # which may come in a dict by the kind of layer, and are only read
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Reached(Exception):
    """Ends a forward pass that has shown all that was wanted of it."""


class Driver:
    """The model's own forward pass is run with its blocks hollowed out.

    That yields the first block's input and each block's other arguments (masks, rotary tables), with which the real
    blocks are then called one by one. Callers load the weights of whatever they call.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self._blocks = [source.model.get_submodule(path) for path in source.block_paths]
        self._arguments: dict[tuple[int, ...], Arguments] = {}  # by block, rows and tokens
        self._keys: dict[int, torch.Tensor] = {}  # by the rows' length
        self._keys_are_chosen = False
        self._token_inputs = TokenInputs(source.vocabulary)
        self._aside = torch.zeros(())  # stands for whatever a block returns besides the hidden states
        self._tokens = tokens = torch.zeros(1, _SAMPLE_TOKENS, dtype=torch.int64)
        with source.loaded(source.outside_names()):
            self._results = self._count_results(tokens)
            self._sample = self.embed(tokens)

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        """int64 [rows, tokens] -> the first block's input, [rows, tokens, width]."""
        first, own_inputs = [], {}

        def record(index: int, hidden: torch.Tensor, /, *args: Any, **kwargs: Any) -> torch.Tensor:
            first.append(hidden)
            if not hidden.is_set_to(first[0]):
                raise self.source.unsupported("it computes between its blocks")
            if self.source.token_input_width:
                own_inputs[index], args = args[0], args[1:]
            if kwargs.get(_CHOSEN_KEYS) is not None:
                kwargs[_CHOSEN_KEYS] = self._all_keys(hidden)
            others = (*args, *(value for name, value in kwargs.items() if name not in (_SHARED_KEYS, *_TABLES)))
            if any(isinstance(value, MutableMapping) or value is self._aside for value in others):
                raise self.source.unsupported("its blocks pass state to each other")
            self._arguments[index, *hidden.shape[:2]] = args, kwargs
            return hidden

        self._to_head(tokens, record)
        self._token_inputs.note(tokens, own_inputs)
        return self.source.shared_keys.first(first[0])

    def block(self, index: int, hidden: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """The tokens are for blocks that choose their experts by them, or that have embeddings of their own."""
        args, kwargs = self._arguments[index, *hidden.shape[:2]]
        if kwargs.get("input_ids") is not None:
            kwargs = kwargs | {"input_ids": tokens.to(self.source.device)}
        if self.source.token_input_width:
            args = self._token_inputs.of(index, tokens).to(self.source.device), *args
        state, shared = hidden.to(self.source.device, non_blocking=True, copy=True), self.source.shared_keys
        if kwargs.get(_SHARED_KEYS) is not None:
            kwargs = kwargs | {_SHARED_KEYS: type(kwargs[_SHARED_KEYS])()}  # or it would keep the last batch's alive
            shared.unpack(state, kwargs[_SHARED_KEYS])
        output = self._blocks[index](shared.hidden(state), *args, **kwargs)
        return shared.pack(output if isinstance(output, torch.Tensor) else output[0], kwargs.get(_SHARED_KEYS, {}))

    def backward(self, index: int, hidden: torch.Tensor, tokens: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        """Run a block again, and turn the gradient at its output into that at its input."""
        hidden = hidden.to(self.source.device).detach().requires_grad_()
        with torch.enable_grad(), _repeatable():
            self.block(index, hidden, tokens).backward(gradient)
        assert hidden.grad is not None
        return hidden.grad

    def head_inputs(self, hidden: torch.Tensor) -> torch.Tensor:
        """From the last block's output."""
        hidden = self.source.shared_keys.hidden(hidden.to(self.source.device))
        return self._to_head(hidden.new_zeros(hidden.shape[:2], dtype=torch.int64), lambda *_, **__: hidden)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """From the last block's output, with whatever scale or cap the model applies after its head."""
        hidden = self.source.shared_keys.hidden(hidden)
        with self._hollow(lambda *_, **__: hidden):
            tokens = hidden.new_zeros(hidden.shape[:2], dtype=torch.int64)
            return self.source.model(input_ids=tokens, use_cache=False).logits

    def logit_pieces(self, hidden: torch.Tensor) -> list[tuple[slice, slice]]:
        """Indices that cut hidden states into pieces whose logits are small enough to hold."""
        rows, length = hidden.shape[:2]
        tokens = max(64, LOGITS_AT_ONCE[self.source.device.type] // self.source.vocabulary)
        tall, wide = max(1, tokens // length), -(-length // -(-length // tokens))
        return [(slice(i, i + tall), slice(j, j + wide)) for i in range(0, rows, tall) for j in range(0, length, wide)]

    def groups(self, index: int, *, as_called: bool = False) -> list[list[SourceLayer]]:
        """A block's layers, grouped by the input that they share: those that are handed the very same tensor."""
        layers, inputs = self.source.blocks[index], {}
        with self.watching(layers, lambda path, x: inputs.update({path: x})), self.borrowing(index, 1):
            self.block(index, self._sample, self._tokens)
        groups: dict[int, list[SourceLayer]] = {}
        for layer in layers:
            if layer.path not in inputs:
                raise self.source.unsupported(f"it does not call {layer.path} as a linear layer")
            groups.setdefault(id(inputs[layer.path]), []).append(layer)
        if as_called:
            return [groups[key] for key in dict.fromkeys(map(id, inputs.values()))]
        return list(groups.values())

    def writers(self, index: int, layers: list[SourceLayer]) -> list[SourceLayer]:
        """Those of a block's layers whose outputs are added to the residual stream as they are.

        Such a layer's output, if it is huge, is the block's: whatever else reads the stream normalizes it first.
        """
        plain = self.block(index, self._sample, self._tokens)
        huge, found = (1 + plain.abs().max()) * _HUGE, []
        for layer in (layer for layer in layers if self._sample.shape[2:] == (layer.outputs,)):
            with self.source.model.get_submodule(layer.path).register_forward_hook(lambda _, __, y: y + huge):
                if (self.block(index, self._sample, self._tokens) / huge - 1).abs().max() < 0.02:
                    found.append(layer)
        return found

    def inputs_of(self, layer: SourceLayer, index: int, hidden: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """Run a block only as far as one of its layers."""
        return self._up_to(layer, lambda: self.block(index, hidden, tokens))

    @contextmanager
    def watching(
        self, layers: Iterable[SourceLayer], see: Callable[[str, torch.Tensor], object], *, outputs: bool = False
    ) -> Iterator[None]:
        """Call `see` with the path and the input, or the output, of each of these layers' modules as it runs."""

        def hook(path: str, module: nn.Module, args: tuple[torch.Tensor], output: torch.Tensor) -> None:
            see(path, output if outputs else args[0])

        with ExitStack() as stack:
            for path in dict.fromkeys(layer.path for layer in layers):
                stack.enter_context(self.source.model.get_submodule(path).register_forward_hook(partial(hook, path)))
            yield

    @contextmanager
    def borrowing(self, index: int, share: float) -> Iterator[None]:
        """Have a block's experts see this share of all tokens, and count afresh those routed to them."""
        modules = self.source.experts(index).values()
        for module in modules:
            module.borrowed_share = share
            module.routed.zero_()
        try:
            yield
        finally:
            for module in modules:
                module.borrowed_share = 0

    def check_blocks(self) -> None:
        """Refuse what cannot be driven, by the first block of each kind."""
        source, firsts = self.source, dict[tuple[str, ...], int]()
        for index, (path, layers) in enumerate(zip(source.block_paths, source.blocks, strict=True)):
            firsts.setdefault(tuple(layer.path.removeprefix(path) for layer in layers), index)
        for index in firsts.values():
            with source.loaded_block(index):
                self.groups(index)

    def check_length(self, length: int) -> None:
        """Blocks that share an indexer's choices can be run apart only while it chooses all keys."""
        if self._keys_are_chosen and length > (self.source.longest_row or 0):
            raise self.source.unsupported(f"its blocks pass state to each other in rows of {length} tokens")

    def _all_keys(self, hidden: torch.Tensor) -> torch.Tensor:
        """What an indexer chooses in a row so short that it leaves no key out: [rows, tokens, tokens]."""
        rows, length = hidden.shape[:2]
        self._keys_are_chosen = True
        self.check_length(length)
        if length not in self._keys:
            positions = torch.arange(length, dtype=torch.int32, device=hidden.device)
            self._keys[length] = positions.minimum(positions[:, None])
        return self._keys[length].expand(rows, -1, -1)

    def _count_results(self, tokens: torch.Tensor) -> int:
        """The length of the tuple that a block returns, as Falcon's do; 0 if it returns the hidden states bare."""
        counts = []

        def stop(module: nn.Module, args: Any, output: Any) -> None:
            counts.append(0 if isinstance(output, torch.Tensor) else len(output))
            raise _Reached

        source, hook = self.source, self._blocks[0].register_forward_hook(stop)
        with hook, source.loaded_block(0), suppress(_Reached):
            source.model(input_ids=tokens.to(source.device), use_cache=False)
        if not counts:
            raise source.unsupported("it does not call its first block")
        return counts[0]

    @contextmanager
    def _hollow(self, stand_in: Callable[..., torch.Tensor]) -> Iterator[None]:
        def forward(index: int, /, *args: Any, **kwargs: Any) -> Any:
            first = [kwargs.pop("hidden_states")] if "hidden_states" in kwargs else []
            hidden = stand_in(index, *first, *args, **kwargs)
            return (hidden, *[self._aside] * (self._results - 1)) if self._results else hidden

        with replaced({block: partial(forward, index) for index, block in enumerate(self._blocks)}):
            yield

    def _to_head(self, tokens: torch.Tensor, stand_in: Callable[..., torch.Tensor]) -> torch.Tensor:
        with self._hollow(stand_in):
            tokens = tokens.to(self.source.device)
            return self._up_to(self.source.head, lambda: self.source.model(input_ids=tokens, use_cache=False))

    def _up_to(self, layer: SourceLayer, run: Callable[[], object]) -> torch.Tensor:
        reached = []

        def stop(inputs: torch.Tensor) -> None:
            reached.append(inputs)
            raise _Reached

        with replaced({self.source.model.get_submodule(layer.path): stop}), suppress(_Reached):
            run()
        if not reached:
            raise self.source.unsupported(f"it does not call {layer.path}")
        return reached.pop()


@contextmanager
def replaced(forwards: dict[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Give modules other forward functions for a while."""
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in forwards:
            del vars(module)["forward"]


@contextmanager
def _repeatable() -> Iterator[None]:
    """On a GPU, attention's gradients are otherwise summed in an order that changes from run to run."""
    memory = torch.utils.deterministic
    strict, lenient = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    fills = memory.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch._C._set_deterministic_algorithms(True)  # the public setter also imports the compiler
    memory.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(strict, warn_only=lenient)
        memory.fill_uninitialized_memory = fills  # type: ignore[attr-defined]
