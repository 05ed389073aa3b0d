"""The model to convert: what it consists of, whether it can be converted, and its weights, a module at a time."""

import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from tailbite.checkpoint.experts import form_of
from tailbite.checkpoint.files import first_line
from tailbite.checkpoint.folder import Checkpoint
from tailbite.checkpoint.naming import (
    EXPERT_PROJECTIONS,
    block_paths,
    group_count,
    is_linear,
    linear_parts,
    stored_names,
)
from tailbite.checkpoint.skeleton import empty_model
from tailbite.checkpoint.unused import dropped, no_place
from tailbite.convert.source.drafts import Drafts, draft_tensors
from tailbite.convert.source.layer import SourceLayer, stays_unpacked
from tailbite.convert.source.passed import SharedKeys
from tailbite.convert.source.split import SplitExperts, SplitGroups
from tailbite.convert.source.stored import Slice, StoredTensors, ahead, check_not_quantized
from tailbite.errors import InputError, TailbiteError, UnsupportedError
from tailbite.trellis.experts.module import check_sizes
from tailbite.trellis.format.rotation import BLOCK

_FP16_MAX = torch.finfo(torch.float16).max
_LARGEST_WEIGHT = 1e7  # two fp16 scales reach beyond this, with room for the spread between channels
_WIDEST_MLP = 55296  # ExLlamaV3 looks for wider ones in slices
_BOUNDS = re.compile(r"\.(in|out)put_(min|max)$")  # of the clipping in Gemma 4's towers, which may be infinite
_BETWEEN_BLOCKS = {  # the driver knows how Gemma 4 does these, and no other family
    "num_kv_shared_layers": "read each other's keys and values",
    "hidden_size_per_layer_input": "take embeddings of their own",
}


class Source:
    """A checkpoint and its transformers model, whose weights stay on disk until `loaded` asks for them."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | None = None) -> None:
        check_not_quantized(checkpoint)
        self.checkpoint, self.device = checkpoint, device
        text = checkpoint.config.get_text_config()
        for field, meaning in _BETWEEN_BLOCKS.items():
            if getattr(text, field, None) and text.model_type != "gemma4_text":
                raise self.unsupported(f"its blocks {meaning} ({field} in config.json)")
        # bf16 has the range for any activation; on a CPU it is slow.
        self.dtype = dtype or (torch.bfloat16 if device.type == "cuda" else torch.float32)
        self.model = empty_model(checkpoint.config, self.dtype)
        self.config = self.model.config.get_text_config()
        embedding = self.model.get_input_embeddings().weight
        self.vocabulary: int = embedding.shape[0]
        self.block_paths = block_paths(self.model)
        if not self.block_paths:
            raise self.unsupported("it has no single list of decoder blocks")
        self.shared_keys = SharedKeys([self.model.get_submodule(path) for path in self.block_paths], self.config)
        self._experts: dict[str, SplitExperts] = {}
        stacks = self._split()
        head = self.model.get_output_embeddings()
        linears = [self._linears(path) for path in self.block_paths]
        if not all(linears) or not isinstance(head, nn.Linear):
            raise self.unsupported("its blocks or its head are not made of linear layers")
        modules = (self.model.get_submodule(path) for paths in linears for path in paths)
        if own := {type(module) for module in modules if not is_linear(module)}:
            raise self.unsupported(f"its layers are of the class {own.pop().__name__}, which cannot be loaded packed")

        self._meta = self.model.state_dict(keep_vars=True)
        self._below: dict[str, list[str]] = defaultdict(list)
        for name in self._meta:
            for cut in re.finditer(r"\.", name):
                self._below[name[: cut.start()]].append(name)
        self._stored = StoredTensors(checkpoint, self.model, self._meta, stacks)
        self.embedding = next(name for name, each in self._meta.items() if each is embedding)
        unused = self._stored.unused()
        self._beside = self._adopt_extras(unused)
        drafted = draft_tensors(unused, self.config.model_type, self.block_paths)
        self.drafts = Drafts(self._stored, self.config.model_type, drafted)
        in_blocks = {name: self._meta[name] for path in self.block_paths for name in self.names(path)}
        self.drafts.check_shapes(self._stored, in_blocks, head.in_features)
        towers = [name for name in self._beside if name not in drafted and not self._stored.is_scale(unused[name])]
        self.extras = towers + list(self.drafts.names)
        self.left_out = [name for name in self._stored.unplaced() if name not in self.drafts.covered]
        self._held: dict[str, list[torch.Tensor]] = {}
        self.blocks = [[layer for path in paths for layer in self._layers(path)] for paths in linears]
        self.layers = [layer for layers in self.blocks for layer in layers]
        self.head = self._layers(next(path for path, module in self.model.named_modules() if module is head))[0]
        if name := self._stored.rearranged(self.text_names()):
            raise self.unsupported(f"transformers rearranges {name} as it loads, which the converter does not")
        for module in self.model.modules():  # rotary tables and the like
            for name, buffer in module.named_buffers(recurse=False):
                if not buffer.is_meta:
                    setattr(module, name, buffer.to(device))

    @property
    def head_is_tied(self) -> bool:
        places = list(self._stored.places.values())
        return places.count(self._stored.places[f"{self.head.path}.weight"]) > 1

    @property
    def state_width(self) -> int:
        """The numbers that pass between blocks for a token. DeepSeek-V4's residual has several streams."""
        return self.head.inputs * getattr(self.config, "hc_mult", 1) + self.shared_keys.width

    @property
    def token_input_width(self) -> int:
        """The numbers in all blocks' own embeddings of a token."""
        return (getattr(self.config, "hidden_size_per_layer_input", None) or 0) * len(self.blocks)

    @property
    def longest_row(self) -> int | None:
        """The most tokens in a row. Past `index_topk`, GLM-5's blocks depend on the choices of earlier ones."""
        name = "index_topk" if self.config.model_type == "glm_moe_dsa" else "max_position_embeddings"
        return getattr(self.config, name, None)

    def unsupported(self, reason: str) -> UnsupportedError:
        return UnsupportedError(f"the architecture {self.checkpoint.config.model_type!r} cannot be converted: {reason}")

    @contextmanager
    def blamed(self, how: str, mend: str) -> Iterator[None]:
        """Refuse the model if its own code fails in here, as it may in any way. The machine's faults pass."""
        try:
            yield
        except (TailbiteError, OSError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if "DefaultCPUAllocator" in str(error):  # torch has no class for this
                raise
            # No `from`: contextlib would raise a StopIteration in place of a RuntimeError that it caused.
            raise self.unsupported(f"it fails {how} ({first_line(error):.300}); {mend}")  # noqa: B904

    def names(self, path: str = "") -> list[str]:
        """The model's tensors, or those of one module."""
        return self._below[path] if path else list(self._meta)

    def block_names(self, index: int) -> list[str]:
        return self.names(self.block_paths[index])

    def outside_names(self) -> list[str]:
        """The tensors that text meets before the first block, and between the last one and the head."""
        inside = {name for path in (*self.block_paths, self.head.path) for name in self.names(path)}
        decoder = self.block_paths[0].rpartition(".")[0].rpartition(".")[0] if self._is_multimodal else ""
        return [name for name in self.names(decoder) if name not in inside]

    def end_names(self) -> list[str]:
        """Those, and the head's."""
        return self.outside_names() + self.names(self.head.path)

    def text_names(self) -> list[str]:
        """All tensors that text meets."""
        paths = (*self.block_paths, self.head.path)
        return self.outside_names() + [name for path in paths for name in self.names(path)]

    def experts(self, index: int) -> dict[str, SplitExperts]:
        return {
            path: module for path, module in self._experts.items() if path.startswith(f"{self.block_paths[index]}.")
        }

    def output_name(self, name: str) -> str:
        """The source's name for a tensor, unless it has none of its own, or lacks the prefix of a whole model."""
        place = self._stored.places[name]
        if name in self.drafts.names:
            return self.drafts.names[name]
        if place.part:
            holder, _, leaf = place.name.rpartition(".")
            is_layer = place.part.expert is not None and "_proj" not in leaf  # as Granite stores a stack of experts
            return name if is_layer else ".".join([holder, *name.split(".")[-3:]])
        if name in self._stored.names:
            is_bare = all(own.endswith(f".{self._stored.places[own].name}") for own in (name, self.embedding))
            return name if is_bare and not self._is_multimodal else place.name
        # A tied head goes beside the decoder that it is tied to, if a loader would look for it there.
        parts = place.name.split(".")
        beside = [".".join([*parts[:depth], name]) for depth in range(len(parts))]
        return stored_names(self.model, beside).get(name, name) if self._is_multimodal else name

    def meta(self, name: str) -> torch.Tensor:
        return self._stored.meta(name)

    def read(self, name: str, device: torch.device | None = None) -> torch.Tensor:
        """A tensor in its stored type, on the CPU by default."""
        return self._stored.decode(self._held.get(name) or self._stored.fetch(name), device or torch.device("cpu"))

    def weight(self, layer: SourceLayer) -> torch.Tensor:
        """[inputs, outputs] on the device, in the stored type."""
        return self.read(f"{layer.path}.weight", self.device)[layer.start : layer.stop].T

    def bias(self, layer: SourceLayer) -> torch.Tensor | None:
        return self.read(f"{layer.path}.bias")[layer.start : layer.stop] if layer.has_bias else None

    def in_turn(self, indices: Iterable[int]) -> Iterator[int]:
        """Go through blocks. While one is in hand its tensors are kept on the host, and a thread reads the next's."""

        def fetch(index: int) -> dict[str, list[torch.Tensor]]:
            return {name: self._stored.fetch(name) for name in self.block_names(index)}

        with ThreadPoolExecutor(1) as pool:
            for index, self._held in ahead(pool, fetch, indices, 1):
                try:
                    yield index
                finally:
                    self._held.clear()

    def count(self, names: Iterable[str]) -> int:
        """The numbers in these tensors, of which tied ones are counted once."""
        return sum({self._stored.places[name]: self._meta[name].numel() for name in names}.values())

    @contextmanager
    def loaded(self, names: list[str]) -> Iterator[None]:
        """Make these tensors of the model real, on the device."""
        try:
            tensors = {}
            for name in names:
                if (place := self._stored.places[name]) not in tensors:  # tied tensors share their memory
                    tensors[place] = self.read(name, self.device).to(self._meta[name].dtype)
                self._assign(name, tensors[place])
            yield
        finally:
            for name in names:
                self._assign(name, self._meta[name])

    def loaded_block(self, index: int) -> AbstractContextManager[None]:
        return self.loaded(self.block_names(index))

    def check_values(self, halved: set[str], advance: Callable[[int, int], None]) -> tuple[int, int]:
        """Read every tensor, and name the first that cannot be converted. `halved` are to be stored in fp16.

        Returns the checksum by which a work folder knows the model, and one of the draft layers.
        """
        lists = [*self._meta, *self._beside], list(self.drafts.names)
        total, done, checksums = sum(self.meta(name).numel() for names in lists for name in names), 0, [0, 0]
        for which, names in enumerate(lists):
            for name, tensor, own in self._stored.read_in_turn(names, self.device):
                self._check_range(name, tensor, _FP16_MAX if name in halved else _LARGEST_WEIGHT)
                checksums[which] = zlib.crc32(own.to_bytes(4, "little"), checksums[which])
                advance(done := done + tensor.numel(), total)
        return checksums[0], checksums[1]

    def exllamav3_obstacle(self) -> str | None:
        """Why ExLlamaV3 could not run the converted model, as far as is known."""
        if self.shared_keys.width or self.token_input_width:
            return "it refuses blocks that share keys or have embeddings of their own"
        if self.config.model_type == "gpt_oss":  # whose 2880 it pads
            return None
        widths = {"the hidden size": self.head.inputs}
        for layer in self.layers:
            leaf = layer.key.rpartition(".")[2]
            if leaf in ("q_proj", "k_proj", "v_proj"):
                widths[f"the width of {leaf}"] = layer.outputs
            elif leaf == "down_proj" and layer.inputs > _WIDEST_MLP:
                return f"it needs an MLP wider than {_WIDEST_MLP} stored in slices, and this one has {layer.inputs}"
        odd = [f"{name} is {width}" for name, width in widths.items() if width % BLOCK]
        return f"it needs multiples of {BLOCK}, but {', '.join(odd)}" if odd else None

    @property
    def _is_multimodal(self) -> bool:
        return self.checkpoint.config.get_text_config() is not self.checkpoint.config

    def _check_range(self, name: str, tensor: torch.Tensor, limit: float) -> None:
        if tensor.is_floating_point() and tensor.numel() and not _BOUNDS.search(name):
            largest = float(torch.stack(tensor.aminmax()).abs().max())
            if not largest <= limit:
                fault = f"{largest:g}, above the limit of {limit:g}" if largest < torch.inf else "NaN or infinity"
                raise InputError(f"tensor {self._stored.places[name].name} holds {fault}; restore the source model")

    def _assign(self, name: str, tensor: torch.Tensor) -> None:
        path, _, leaf = name.rpartition(".")
        if isinstance(self._meta[name], nn.Parameter) and not isinstance(tensor, nn.Parameter):
            tensor = nn.Parameter(tensor, False)
        setattr(self.model.get_submodule(path), leaf, tensor)

    def _split(self) -> dict[str, Slice]:
        """Take experts and grouped layers apart. Returns where each of their tensors lies if the source stacks them."""
        stored = stored_names(self.model, self.checkpoint.tensors)
        stacks: dict[str, Slice] = {}
        split: SplitExperts | SplitGroups
        for path, module in list(self.model.named_modules()):
            if form := form_of(module):
                check_sizes(form.members, form.hidden, form.inner)
                found = (names for names in EXPERT_PROJECTIONS if f"{path}.0.{names[1]}.weight" in stored)
                names = next(found, EXPERT_PROJECTIONS[self.config.model_type == "mixtral"])
                split = self._experts[path] = SplitExperts(module, form, names)
            elif groups := group_count(module):
                split = SplitGroups(module.weight, groups)
            else:
                continue
            stacks |= {f"{path}.{own}": each._replace(name=f"{path}.{each.name}") for own, each in split.slices.items()}
            self.model.set_submodule(path, split)
        if any("expert" in name and tensor.dim() > 2 for name, tensor in self.model.named_parameters()):
            raise self.unsupported("its experts are not MLPs of two or three linear layers")
        return stacks

    def _linears(self, root: str) -> list[str]:
        """The paths of a block's layers that are to be quantized: not the routers, which lie beside the experts."""
        mixtures = {path.rpartition(".")[0] for path in self._experts}
        routers = tuple(f"{path}.{name}." for path in mixtures for name in ("gate", "router"))
        modules = self.model.get_submodule(root).named_modules(prefix=root)
        linears = [path for path, m in modules if isinstance(m, nn.Linear) and path.rpartition(".")[0] not in mixtures]
        return [
            path for path in linears if not (path.startswith(routers) or stays_unpacked(path, self.config.model_type))
        ]

    def _layers(self, path: str) -> list[SourceLayer]:
        module: Any = self.model.get_submodule(path)
        key, parts = self.output_name(f"{path}.weight").removesuffix(".weight"), linear_parts(self.model, path)
        facts = module.in_features, module.bias is not None, path.rsplit(".", 2)[0] in self._experts
        keys = [f"{key.rpartition('.')[0]}.{part.key.rpartition('.')[2]}" for part in parts] if parts[1:] else [key]
        return [SourceLayer(key, path, part.start, part.stop, *facts) for key, part in zip(keys, parts, strict=True)]

    def _adopt_extras(self, unused: dict[str, str]) -> list[str]:
        """The tensors of a multimodal checkpoint for which the language model has no place. They are copied."""
        blocks = self.block_paths[0].removesuffix("0")
        if needed := dropped(self.model, sorted(unused)):
            raise no_place(self.model, unused[needed[0]])
        extras = sorted(name for name in unused if self._is_multimodal and not name.startswith(blocks))
        for name in extras:
            self._stored.adopt(name)
        return extras
