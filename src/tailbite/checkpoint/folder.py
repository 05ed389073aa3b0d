"""Finding a model's files: its configuration, its tensors and its tokenizer."""

import copy
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tailbite.checkpoint import foreign, hub, side_files
from tailbite.checkpoint.config_limits import check_limits
from tailbite.checkpoint.configuration import build_config
from tailbite.checkpoint.files import (
    INDEX,
    MAX_INDEX_BYTES,
    SHARDS,
    WEIGHTS,
    TensorFiles,
    first_line,
    indexed_files,
    read_json,
    user_path,
    weight_files,
)
from tailbite.checkpoint.rope_settings import settle_rope
from tailbite.errors import InputError, TailbiteError

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase


_MISTRALS, _TEKKEN_TOKENS = ("mistral", "mistral3", "ministral"), 131072


def is_hub_id(model: str | os.PathLike[str]) -> bool:
    """`owner/name` or `owner/name@revision`, unless that is a path on this machine."""
    if not isinstance(model, str) or model.startswith(".") or model.partition("@")[0].count("/") != 1:
        return False
    path = user_path(model)
    return not (path.is_absolute() or path.exists())


def _find_model(model: str | os.PathLike[str], headers_only: bool) -> Path:
    """The folder of a local model, or of a hub id, which is downloaded if need be."""
    path, name = user_path(model), os.fspath(model)
    if is_hub_id(model):
        return _download(name, headers_only)
    if name and path.is_dir():
        return path
    if path.is_file():
        raise foreign.file_for_folder(path)
    raise InputError(f"no model at '{name}': give an existing folder or a hub id such as owner/name")


def _download(name: str, headers_only: bool) -> Path:
    # The index comes first: it tells the weights from the second copy of them that some repositories hold.
    # The hub's * also matches a slash. README.md keeps it from warning that no file matched.
    small = ["config.json", "adapter_config.json", INDEX, "README.md"]
    small += [] if headers_only else ["quantization_config.json", *side_files.ALL]
    folder = hub.fetch(name, small, [f"*/{pattern}" for pattern in small if pattern.startswith("*")], quiet=True)
    if not (folder / "config.json").is_file():
        if instead := foreign.other_weights(folder):
            raise InputError(f"{name} has no config.json. {instead}")
        mend = hub.branch_advice(name) or "pick one with owner/name@revision. A repository of GGUF files is not read"
        raise InputError(f"{name} has no config.json. {foreign.BRANCHES}; {mend}")
    foreign.refuse_method(folder, read_json(folder / "config.json"))  # before gigabytes are fetched in vain
    if not (headers_only or _has_weights(folder)):
        hub.fetch(name, ["config.json", *(indexed_files(folder) or [WEIGHTS, SHARDS])], ["*/*"])
    return folder


def _has_weights(folder: Path) -> bool:
    return all((folder / file).is_file() for file in indexed_files(folder) or [WEIGHTS])


def _hub_headers(name: str, folder: Path) -> TensorFiles:
    """folder: the cached one, which is named after its commit."""
    pinned = f"{name.partition('@')[0]}@{folder.name}"
    files = indexed_files(folder) or list(hub.weight_sizes(pinned))
    if not files:
        raise InputError(f"{name} has no {WEIGHTS} and no shards of it; only safetensors weights are read")
    return TensorFiles.of_headers(dict(zip(map(Path(name).joinpath, files), hub.headers(pinned, files), strict=True)))


def _end_tokens(file: Path, settings: dict[str, Any]) -> list[int]:
    stop = settings.get("eos_token_id")
    tokens = [] if stop is None else stop if isinstance(stop, list) else [stop]
    if any(type(token) is not int or abs(token) >= 2**31 for token in tokens):
        raise InputError(f"eos_token_id in {file} must be a token's number or a list of them, not {stop!r:.60}")
    return [token for token in tokens if token >= 0]  # -1 stands for none


class Checkpoint:
    """A model on disk, given by folder or hub id: its configuration, its tensors and its side files.

    `raw_config` is config.json, within its limits and with its rotary settings given once. With `headers_only`, no
    weights or side files are downloaded, and only the tensors' shapes and types can be counted on.
    """

    def __init__(self, model: str | os.PathLike[str], *, headers_only: bool = False) -> None:
        self.folder = _find_model(model, headers_only)
        file = self.folder / "config.json"
        if not file.is_file():
            raise foreign.without_config(self.folder)
        settings = read_json(file)
        check_limits(file, settings)
        self.raw_config = settle_rope(file, settings)
        try:
            if headers_only and is_hub_id(model) and not _has_weights(self.folder):
                self.tensors = _hub_headers(os.fspath(model), self.folder)
            else:
                self.tensors = TensorFiles(weight_files(self.folder))
        except TailbiteError:
            foreign.refuse_method(self.folder, settings)  # other methods have other files and types
            raise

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
    def config(self) -> "PreTrainedConfig":
        """transformers' configuration, for a model that transformers itself can run as a causal language model."""
        return build_config(self.folder / "config.json", self.raw_config, len(self.tensors))

    def generation_config(self) -> "GenerationConfig | None":
        """transformers' generation settings, or None if the model has no file of them."""
        from transformers import GenerationConfig

        if not side_files.files_in(self.folder, [side_files.GENERATION]):
            return None
        file = self.folder / side_files.GENERATION
        settings = read_json(file)
        _end_tokens(file, settings)
        try:
            return GenerationConfig.from_dict(settings)
        except Exception as error:  # its checks trip over a field of the wrong type with errors of many kinds
            raise InputError(f"{file} is not valid: {first_line(error)}") from error

    def end_tokens(self) -> list[int]:
        """Every token that generation_config.json, config.json or its text_config names as the end of an answer."""
        generation, file = self.folder / side_files.GENERATION, self.folder / "config.json"
        tokens = _end_tokens(generation, read_json(generation)) if generation.is_file() else []
        for settings in (self.raw_config, self.raw_config.get("text_config")):
            tokens += _end_tokens(file, settings) if isinstance(settings, dict) else []
        return list(dict.fromkeys(tokens))

    def side_files(self) -> list[Path]:
        """What a converted model inherits: tokenizer, chat templates, generation settings and licence.

        Named templates lie in a folder of their own, so a file's place is its path relative to `folder`.
        """
        return side_files.files_in(self.folder, side_files.ALL)

    def tokenizer(self) -> "PreTrainedTokenizerBase":
        from transformers.utils import is_protobuf_available, is_sentencepiece_available

        files = side_files.files_in(self.folder, side_files.TOKENIZER)
        # Without one of these transformers makes up a tokenizer with an empty vocabulary.
        file = next((self.folder / name for name in side_files.VOCABULARIES if self.folder / name in files), None)
        if file is None:
            raise InputError(f"{self.folder} has no tokenizer.json; copy the tokenizer's files from the source model")
        config = copy.copy(self.config)  # or transformers would read config.json again, unchecked
        config.name_or_path = self.folder
        try:
            tokenizer = _read_tokenizer(file, config)
        except Exception as error:  # the tokenizers library raises plain Exception
            for each in files:  # its message seldom says which of them it was reading
                foreign.refuse_stand_in(each)
                if each.suffix == ".json":
                    read_json(each, MAX_INDEX_BYTES)
            if file.suffix == ".model" and not (is_sentencepiece_available() and is_protobuf_available()):
                raise InputError(
                    f"{self.folder} has a SentencePiece tokenizer.model and no tokenizer.json; to read it, run "
                    "`pip install sentencepiece protobuf`"
                ) from error
            raise InputError(f"the tokenizer in {self.folder} cannot be read: {first_line(error)}") from error
        if type(length := tokenizer.model_max_length) not in (int, float):  # it is compared with every text's length
            raise InputError(
                f"model_max_length in {self.folder / 'tokenizer_config.json'} must be a number, not {length!r:.40}; "
                "correct it"
            )
        tokenizer.chat_template = tokenizer.chat_template or self._processor_template()
        return tokenizer

    def _processor_template(self) -> str | None:
        """Multimodal models may keep their template in a file that transformers reads only for their processor."""
        file = self.folder / "chat_template.json"
        if not file.is_file():
            return None
        if not isinstance(template := read_json(file).get("chat_template"), str):
            raise InputError(f"{file} must hold the template as a string under 'chat_template'; restore it")
        return template


def _read_tokenizer(file: Path, config: "PreTrainedConfig") -> "PreTrainedTokenizerBase":
    """As its model was trained with it, which some published files do not say."""
    from transformers import AutoTokenizer, LlamaTokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer, TokenizersBackend

    # Mistral Small 3 comes with another rule for cutting a text into words than its own.
    is_tekken = config.model_type in _MISTRALS and config.get_text_config().vocab_size == _TEKKEN_TOKENS
    options = {"fix_mistral_regex": True} if is_tekken else {}
    tokenizer = AutoTokenizer.from_pretrained(file.parent, config=config, trust_remote_code=False, **options)
    # Qwen3.5 names Qwen2's class, which cuts the words of Hindi and Thai at each vowel sign.
    if type(tokenizer) is Qwen2Tokenizer and config.model_type.startswith("qwen3_5"):
        return Qwen3_5Tokenizer.from_pretrained(file.parent)
    # transformers 5.17 reads a vocabulary of bytes that names Llama 2's class as SentencePiece's, and drops all spaces.
    if type(tokenizer) is LlamaTokenizer and file.name == "tokenizer.json":
        decoder = read_json(file, MAX_INDEX_BYTES).get("decoder") or {}
        if decoder.get("type") == "ByteLevel":
            return TokenizersBackend.from_pretrained(file.parent, **options)
    return tokenizer
