"""What a user has in place of a model that can be read. Each refusal names the file or field that it goes by."""

import codecs
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tailbite.errors import InputError, UnsupportedError

_MEND = "get an EXL3 edition of the model, or convert the original with `tailbite quantize`"
# Methods that no command reads. FP8 goes by several names, and the converter takes it.
_METHODS = {"exl2": "EXL2", "gptq": "GPTQ", "awq": "AWQ"}
_TENSORS = {"q_weight": "EXL2", "qweight": "GPTQ or AWQ", "absmax": "bitsandbytes"}
_PICKLED = "pickled weights; only safetensors weights are read, so get or save the model in that format"
_OTHER_WEIGHTS = {
    "*.gguf": f"GGUF, the format of llama.cpp, which is not read; {_MEND}",
    "output*.safetensors": f"usually EXL2, the format of ExLlamaV2, which is not read; {_MEND}",
    "adapter_*": "part of a LoRA adapter, not of a whole model; give its base model, and it as --lora or lora=",
    "consolidated*.safetensors": "in Mistral's own format; get the edition for transformers",
    "pytorch_model*.bin": _PICKLED,
    "*.pt": _PICKLED,
    "*.pth": _PICKLED,
    "*.ckpt": _PICKLED,
    "*.safetensors": "not named as transformers names weights; if it is the whole model, rename it model.safetensors",
}
BRANCHES = "Publishers of EXL3 usually keep each bit rate on a branch, and only a README on the main one"


def refuse_method(folder: Path, config: dict[str, Any]) -> None:
    """Refuse a quantization that config.json names and that no command reads."""
    settings = config.get("quantization_config")
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if isinstance(method, str) and method.lower() in _METHODS:
        raise _quantized(folder, _METHODS[method.lower()], f"quant_method in its config.json is {method!r}")
    if method is None and isinstance(config.get("quantization"), dict):
        raise _quantized(folder, "MLX", "its config.json has the field 'quantization'")


def refuse_quantized(folder: Path, config: dict[str, Any], names: Iterable[str]) -> None:
    """Refuse all but plain weights, in a checkpoint that is not EXL3."""
    refuse_method(folder, config)
    if settings := config.get("quantization_config"):
        method = settings.get("quant_method")
        if method == "fp8":
            raise UnsupportedError(
                f"{folder} is quantized with fp8 (quant_method in its config.json), which is converted but not run; "
                "convert it with `tailbite quantize`"
            )
        raise _quantized(folder, "another method", f"quant_method in its config.json is {method!r:.40}")
    for name in names:
        if method := _TENSORS.get(name.rpartition(".")[2]):
            raise _quantized(folder, method, f"it has the tensor {name}")


def _quantized(folder: Path, method: str, evidence: str) -> UnsupportedError:
    return UnsupportedError(
        f"{folder} is quantized with {method} ({evidence}), and only EXL3 and plain weights are read; {_MEND}"
    )


def other_weights(folder: Path) -> str | None:
    """A sentence on the weights that a folder holds in place of transformers' safetensors files."""
    for pattern, meaning in _OTHER_WEIGHTS.items():
        for file in sorted(folder.glob(pattern)):
            if not file.match("model*.safetensors"):
                return f"Its {file.name} is {meaning}"
    return None


def unread_adapter(folder: Path) -> str | None:
    """A warning, if an adapter lies beside a whole model."""
    if names := sorted(file.name for file in (*folder.glob("adapter_config.json"), *folder.glob("adapter_model.*"))):
        return (
            f"the adapter in {folder} ({', '.join(names)}) is not applied, and the base model is used; to use the "
            "adapter, give that folder as --lora or lora= too, or merge it into the model before converting"
        )
    return None


def file_for_folder(file: Path) -> InputError:
    if file.suffix == ".gguf":
        return InputError(f"{file} is {_OTHER_WEIGHTS['*.gguf']}")
    return InputError(f"{file} is a file; give the folder that holds the model's config.json")


def without_config(folder: Path) -> InputError:
    """What a folder with no config.json usually is."""
    if instead := other_weights(folder):
        return InputError(f"{folder} has no config.json. {instead}")
    inside = sorted([*folder.glob("[!.]*/config.json"), *folder.glob("snapshots/*/config.json")])
    if inside := [config for config in inside if any(config.parent.glob("*.safetensors"))]:
        return InputError(f"{folder} has no config.json, but {inside[0].parent} has; give that folder")
    if [file.name for file in folder.glob("[!.]*") if file.suffix not in (".png", ".svg", ".json")] == ["README.md"]:
        return InputError(f"{folder} has no config.json. {BRANCHES}; pick a branch with owner/name@revision")
    return InputError(
        f"{folder} has no config.json, so it is not a finished model; finish its download or conversion, or give "
        "another folder"
    )


def refuse_stand_in(file: Path) -> None:
    """Name what lies in the place of a file that could not be read, if downloading it the same way gives the same."""
    start = b""
    with suppress(OSError), file.open("rb") as stream:
        start = stream.read(64).lower()
    if start.startswith(b"version https://git-lfs"):
        raise InputError(
            f"{file} is a Git LFS pointer, as a clone without git-lfs leaves; run `git lfs pull`, or use `hf download`"
        )
    if start.startswith((b"<!doctype html", b"<html")):
        raise InputError(f"{file} is a web page that was saved in place of the file; fetch it with `hf download`")
    if start.startswith(codecs.BOM_UTF8):
        raise InputError(f"{file} starts with a byte order mark (BOM); save it as UTF-8 without one")
    if start.startswith(b"gguf"):
        raise InputError(f"{file} is {_OTHER_WEIGHTS['*.gguf']}")
    if start.startswith(b"pk\x03\x04"):
        raise InputError(f"{file} is an archive of {_PICKLED}")
