"""Finding a model's files and reading them, one tensor at a time. Nothing in a checkpoint is unpickled or run."""

import json
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from tailbite.errors import InputError, UnsupportedError
from tailbite.models import hub

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_SHARDS = "model-*-of-*.safetensors"
_SIDE_FILES = (
    *("*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt", "LICENSE*", "NOTICE*"),
    "additional_chat_templates/*.jinja",
)
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def first_line(error: BaseException) -> str:
    """Another library's message, cut to fit into one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def find_model(model: str | os.PathLike[str]) -> Path:
    """The folder of a local model, or of a hub id (`owner/name` or `owner/name@revision`), downloaded if need be."""
    name, path = os.fspath(model), Path(os.path.expanduser(model))  # noqa: PTH111  pathlib raises on an unknown user
    if name and path.is_dir():
        return path
    if path.is_file():
        raise InputError(f"{name} is a file; give the folder that holds the model's config.json")
    if not isinstance(model, str) or path.is_absolute() or name.startswith(".") or name.count("/") != 1:
        raise InputError(f"no model at '{name}': give an existing folder or a hub id such as owner/name")
    return _download(name)


def _download(name: str) -> Path:
    # The index comes first: it tells the weights from the second copy of them that some repositories hold.
    # The hub's * also matches a slash. README.md keeps it from warning that no file matched.
    nested = [f"*/{pattern}" for pattern in _SIDE_FILES if not pattern.endswith(".jinja")]
    folder = hub.fetch(name, [*_SIDE_FILES, "README.md"], nested, quiet=True)
    if not (folder / "config.json").is_file():
        mend = hub.branch_advice(name) or "pick a branch with owner/name@revision, or another repository"
        raise InputError(
            f"{name} has no config.json. Publishers of EXL3 usually keep each bit rate on a branch, and only a README "
            f"on the main one; {mend}"
        )
    indexed = _indexed_files(folder)
    if not all((folder / file).is_file() for file in indexed or [WEIGHTS]):
        hub.fetch(name, indexed or [WEIGHTS, _SHARDS], ["*/*"])
    return folder


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as JSON ({first_line(error)}); restore it") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object; restore it")
    return content


def _indexed_files(folder: Path) -> list[str]:
    if not (folder / INDEX).is_file():
        return []
    weight_map = _read_json(folder / INDEX).get("weight_map")
    files = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not files or not all(isinstance(file, str) and Path(file).name == file for file in files):
        raise InputError(f"{folder / INDEX} must have a weight_map from tensors to files in its own folder")
    return sorted(set(files))


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files of a model. As in transformers, a single file wins over an index."""
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    files = [folder / file for file in _indexed_files(folder)] or sorted(folder.glob(_SHARDS))
    if not files:
        raise InputError(f"{folder} has no {WEIGHTS} and no shards of it; only safetensors weights are read")
    return files


class TensorFiles(Mapping[str, torch.Tensor]):
    """Tensors by name, over any number of safetensors files. Each look-up reads a new CPU tensor from disk.

    Opening checks every header against its file's length. `meta` holds all shapes and dtypes as meta tensors.
    """

    def __init__(self, files: list[Path]) -> None:
        self.files = files
        self.meta: dict[str, torch.Tensor] = {}
        self._handles: dict[str, Any] = {}
        for file in files:
            if not file.is_file():
                raise InputError(f"{file} is missing; download or convert the model again")
            try:
                # Not mapped: pages of a mapping stay resident, and a converter reads more than it may hold.
                handle = safe_open(file, framework="pt", backend="pread")
            except (SafetensorError, OSError) as error:
                raise InputError(
                    f"{file} is truncated or damaged ({first_line(error)}); download or convert the model again"
                ) from error
            for name in handle.offset_keys():
                header = handle.get_slice(name)
                if name in self.meta:
                    raise InputError(f"tensor {name} is in two files of {file.parent}; remove the stale one")
                if header.get_dtype() not in _DTYPES:
                    raise UnsupportedError(f"tensor {name} in {file} has type {header.get_dtype()}, which is not read")
                self.meta[name] = torch.empty(header.get_shape(), dtype=_DTYPES[header.get_dtype()], device="meta")
                self._handles[name] = handle

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._handles[name].get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self.meta

    def __iter__(self) -> Iterator[str]:
        return iter(self.meta)

    def __len__(self) -> int:
        return len(self.meta)


class Checkpoint:
    """A model on disk, given by folder or hub id: its configuration, its tensors and its side files."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self.folder = find_model(model)
        if not (self.folder / "config.json").is_file():
            raise InputError(f"{os.fspath(model)} has no config.json, so it is not a finished model")
        self.raw_config = _read_json(self.folder / "config.json")
        self.tensors = TensorFiles(weight_files(self.folder))

    @property
    def quantization(self) -> dict[str, Any]:
        """The `quantization_config` of config.json; empty for a model that is not quantized."""
        settings = self.raw_config.get("quantization_config") or {}
        if not isinstance(settings, dict):
            raise InputError(f"quantization_config in {self.folder / 'config.json'} must be a JSON object")
        return settings

    @property
    def is_exl3(self) -> bool:
        return self.quantization.get("quant_method") == "exl3" or any(n.endswith(".trellis") for n in self.tensors)

    @cached_property
    def config(self) -> Any:
        """transformers' configuration, for a model that transformers itself can run as a causal language model."""
        from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

        kind = self.raw_config.get("model_type")
        if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
            raise UnsupportedError(
                f"transformers does not know the architecture {kind!r} of {self.folder}, and a checkpoint's own code "
                "is never run; try a newer transformers"
            )
        if CONFIG_MAPPING[kind] not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise UnsupportedError(f"the architecture {kind!r} of {self.folder} is not a causal language model")
        try:
            config = CONFIG_MAPPING[kind].from_pretrained(self.folder)
        except Exception as error:  # configurations validate their fields with errors of many kinds
            raise InputError(f"{self.folder / 'config.json'} is not valid: {' '.join(str(error).split())}") from error
        blocks = getattr(config.get_text_config(), "num_hidden_layers", 0)
        if blocks > len(self.tensors):  # building that many, even without weights, could take any time and memory
            raise InputError(f"{self.folder / 'config.json'} has {blocks} blocks, more than the model has tensors")
        config._attn_implementation = None  # config.json could name a kernel to fetch from the hub and run
        config.return_dict = config.get_text_config().return_dict = True  # models read their decoders' results by name
        return config

    def generation_config(self) -> Any:
        """transformers' generation settings, or None if the model has no file of them."""
        from transformers import GenerationConfig

        file = self.folder / "generation_config.json"
        if not file.is_file():
            return None
        settings = _read_json(file)
        stop = settings.get("eos_token_id")
        if stop is not None and any(type(token) is not int for token in (stop if isinstance(stop, list) else [stop])):
            raise InputError(f"eos_token_id in {file} must be a token's number or a list of them, not {stop!r}")
        try:
            return GenerationConfig.from_dict(settings)
        except (ValueError, TypeError) as error:
            raise InputError(f"{file} is not valid: {first_line(error)}") from error

    def side_files(self) -> list[Path]:
        """What a converted model inherits unchanged: tokenizer, chat templates, generation settings and licence.

        Named templates lie in a folder of their own, so a file's place is its path relative to `folder`.
        """
        own = {"config.json", "quantization_config.json"}
        found = {file for pattern in _SIDE_FILES for file in self.folder.glob(pattern) if file.is_file()}
        return sorted(file for file in found if file.name not in own and not file.name.endswith(".index.json"))

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        # Without these transformers makes up a tokenizer with an empty vocabulary.
        if not any((self.folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise InputError(f"{self.folder} has no tokenizer.json; copy the tokenizer's files from the source model")
        try:
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise InputError(f"the tokenizer in {self.folder} cannot be read: {first_line(error)}") from error
