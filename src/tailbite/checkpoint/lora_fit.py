"""Giving each tensor of a LoRA adapter a place in a model, by its name and shape."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from tailbite.checkpoint.files import FLOATS, TensorFiles
from tailbite.checkpoint.lora_settings import MERGE, LoraSettings
from tailbite.checkpoint.naming import block_paths, is_linear, linear_parts, stored_names
from tailbite.errors import InputError, UnsupportedError

MAX_RANK = 4096

_HALF = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_BODY = re.compile(r"(model\.language_model|language_model\.model|language_model|model)\.")
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class Piece(NamedTuple):
    """scale * b[rows] a is added to a module's outputs from `start` on. `a` and `b` name tensors."""

    a: str
    b: str
    scale: float
    rows: slice
    start: int = 0


class Fit:
    """`names` has, for each of the tensors that belong to `model`, peft's name of it without `prefix`.

    By a module's path, `modules` has the module without its weights, `pieces` its updates, and `whole` the names of
    the tensors that replace its parameters.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        settings: LoraSettings,
        tensors: TensorFiles,
        names: dict[str, str],
        prefix: str = "",
    ) -> None:
        self.folder, self.tensors = settings.file.parent, tensors
        self._model, self._settings, self._prefix = model, settings, prefix
        self.modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        decoder = model.get_decoder()
        self._body = next(path for path, module in self.modules.items() if module is decoder)
        self._ends = (model.get_input_embeddings(), model.get_output_embeddings()) if model.can_generate() else ()
        self.pieces: dict[str, list[Piece]] = defaultdict(list)
        self.whole: dict[str, dict[str, str]] = defaultdict(dict)
        self._place_all(names)

    def _place_all(self, names: dict[str, str]) -> None:
        halves: dict[str, dict[str, str]] = defaultdict(dict)
        others: dict[str, str] = {}
        for stored, name in names.items():
            if (dtype := self.tensors.meta[stored].dtype) not in FLOATS:
                raise InputError(f"tensor {stored} in {self.folder} has type {dtype}; save the adapter as floats")
            half = _HALF.fullmatch(name)
            known, key = (halves[half[1]], half[2] or half[3]) if half else (others, name.replace(".base_layer.", "."))
            if known.setdefault(key, stored) != stored:
                raise InputError(f"{self.folder} has both {known[key]} and {stored}; save the adapter again")
        parameters = [*(f"{name}.weight" for name in halves), *others]
        self._renamed = {name: own for own, name in stored_names(self._model, parameters).items()}
        for name, pair in halves.items():
            if len(pair) < 2:
                raise InputError(f"tensor {min(pair.values())} in {self.folder} lacks its other half; save it again")
            self._place_pair(name, pair["A"], pair["B"])
        for name, stored in others.items():
            self._place_whole(name, stored)
        for path, own in self.whole.items():
            if matrix_shape(self.modules[path])[0] and len(own) < len(list(self.modules[path].parameters())):
                raise InputError(f"{self.folder} replaces only a part of {path}; save the adapter again")

    def _paths(self, name: str) -> Iterator[str]:
        """Where the module of the parameter `name` may lie: a wrapper for images moves the language model."""
        yield (path := name.rpartition(".")[0])
        yield self._renamed.get(name, name).rpartition(".")[0]
        if body := _BODY.match(path):
            yield f"{self._body}.{path[body.end() :]}"
            yield path[body.end() :]

    def _targets(self, path: str) -> list[tuple[str, int, int]]:
        """The modules that make the outputs of the layer `path`, each with the run of its own outputs that it gives."""
        if path in self.modules:
            module = self.modules[path]
            return [(path, 0, matrix_shape(module)[0])]
        parent, _, leaf = path.rpartition(".")
        if leaf in _FUSED and all(f"{parent}.{part}" in self.modules for part in _FUSED[leaf]):
            return [target for part in _FUSED[leaf] for target in self._targets(f"{parent}.{part}")]
        joined = (each for name in _FUSED if is_linear(self.modules.get(each := f"{parent}.{name}", self._model)))
        parts = ((each, part) for each in joined for part in linear_parts(self._model, each))
        return [(each, part.start, part.stop) for each, part in parts if part.key == path]

    def _place_pair(self, name: str, a: str, b: str) -> None:
        targets = next(filter(None, map(self._targets, self._paths(f"{name}.weight"))), None)
        if ".experts." in f"{name}." or name.endswith(".experts.base_layer"):
            raise UnsupportedError(f"tensor {a} in {self.folder} adapts experts, which is not supported; {MERGE}")
        if targets is None:
            raise self._no_place(a)
        module = self.modules[targets[0][0]]
        outputs, inputs = sum(stop - start for _, start, stop in targets), matrix_shape(module)[1]
        if not inputs or isinstance(module, nn.Embedding) != ("lora_embedding" in a):
            raise UnsupportedError(
                f"tensor {a} in {self.folder} adapts a {type(module).__name__}, which is not supported; {MERGE}"
            )
        rank = next(iter(self.tensors.meta[a].shape), 0)
        if not 0 < rank <= MAX_RANK:
            raise InputError(f"tensor {a} in {self.folder} has rank {rank}, and ranks from 1 to {MAX_RANK} are applied")
        self._check_shape(a, (rank, inputs))
        self._check_shape(b, (outputs, rank))
        scale, first = self._settings.scale(self._prefix + name, rank), 0
        for path, start, stop in targets:
            self.pieces[path].append(Piece(a, b, scale, slice(first, first + stop - start), start))
            first += stop - start

    def _place_whole(self, name: str, stored: str) -> None:
        """peft stores `modules_to_save` whole, and so too an embedding or a head that it adapts."""
        path, leaf = next((path for path in self._paths(name) if path in self.modules), None), name.rpartition(".")[2]
        if path is None and ".lora_" not in name and ".experts." not in name:
            raise self._no_place(stored)
        module = self.modules[path or ""]
        parameter = module._parameters.get(leaf)
        if not path or parameter is None or not (module in self._ends or (leaf == "weight" and parameter.dim() == 1)):
            raise UnsupportedError(
                f"tensor {stored} in {self.folder} is not applied: modules_to_save and trained biases are served only "
                f"for the embedding, the head and the weights of norms; {MERGE}"
            )
        self._check_shape(stored, tuple(parameter.shape))
        self.whole[path][leaf] = stored

    def _no_place(self, stored: str) -> InputError:
        return self._of_another_model(f"this one has no place for its tensor {stored}")

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if (found := tuple(self.tensors.meta[name].shape)) != shape:
            raise self._of_another_model(f"its tensor {name} has shape {found}, and this one needs {shape}")

    def check_depth(self) -> None:
        """A shallower model of the same width has tensors that all fit."""
        last, ends = "".join(block_paths(self._model)[-1:]) + ".", self._settings.in_every_block
        inside = [path for path in self.modules if path.startswith(last) and matrix_shape(self.modules[path])[1]]
        due = [path for path in inside if path.endswith(tuple(f".{end}" for end in ends))]
        if due and not self.pieces.keys() & set(inside):
            raise self._of_another_model(f"it has nothing for {due[0]} in this one's last block")

    def _of_another_model(self, reason: str) -> InputError:
        base = self._settings.base_model
        mend = f"it was trained on {base!r:.120}" if base else "use the model that it was trained on"
        return InputError(f"the adapter in {self.folder} is for another model: {reason}; {mend}")


def matrix_shape(module: Any) -> tuple[int, int]:
    """The outputs and inputs of a module that can be adapted, and zeros for any other."""
    if is_linear(module):
        return module.out_features, module.in_features
    if isinstance(module, nn.Embedding) and type(module) is not nn.Embedding and embedding_scale(module) is None:
        return 0, 0
    if isinstance(module, nn.Embedding) or type(module).__name__ == "Conv1D":  # GPT-2's, which is a linear layer
        return module.weight.shape[1], module.weight.shape[0]
    return 0, 0


def embedding_scale(module: nn.Module) -> float | None:
    """What a table's rows are multiplied by. None for a subclass that does something unknown with them."""
    scale = getattr(module, "scalar_embed_scale", getattr(module, "embed_scale", None))
    return 1.0 if type(module) is nn.Embedding else scale if isinstance(scale, int | float) else None
