"""What the adapter_config.json of a LoRA adapter says: whether it can be served, and how much each update weighs."""

import time
from pathlib import Path
from typing import Any

import regex

from tailbite.checkpoint.files import first_line, read_json
from tailbite.errors import InputError, UnsupportedError

MERGE = "merge the adapter into its model with peft's merge_and_unload, and use or convert the result"
MAX_PATTERNS, MAX_PATTERN_LENGTH = 4096, 512
MAX_MATCHING_SECONDS = 10

_REFUSED = {
    "use_dora": "DoRA",
    "lora_bias": "biases of its own",
    "target_parameters": "updates of bare parameters, such as experts",
    "trainable_token_indices": "trained tokens",
    "layer_replication": "repeated blocks",
    "alora_invocation_tokens": "activated LoRA",
}
# Other fields that are named use_* or *_config choose a variant. These matter only to training, or are served.
_HARMLESS = ("use_rslora", "runtime_config", "eva_config", "corda_config", "astra_config", "lora_ga_config")
# Other starts, such as PiSSA's, change the model's own weights. peft resets the field when it converts such an adapter.
_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")


class LoraSettings:
    def __init__(self, file: Path) -> None:
        self.file, self._fields = file, read_json(file)
        self._refuse_variants()
        self._rank, self._alpha = (self._number(name, self._fields.get(name, 8)) for name in ("r", "lora_alpha"))
        self._ranks, self._alphas = self._patterns("rank_pattern"), self._patterns("alpha_pattern")
        self._seconds_left: float = MAX_MATCHING_SECONDS

    @property
    def base_model(self) -> str | None:
        name = self._fields.get("base_model_name_or_path")
        return name if name and isinstance(name, str) else None

    @property
    def in_every_block(self) -> list[str]:
        """The names of the layers that it adapts in all blocks, as far as its settings tell."""
        targets = self._fields.get("target_modules")
        some = self._fields.get("layers_to_transform") not in (None, []) or self._fields.get("exclude_modules")
        return [] if some or not isinstance(targets, list) else [each for each in targets if isinstance(each, str)]

    def scale(self, name: str, rank: int) -> float:
        """The factor of the update of the module that peft called `name`, whose tensors have this rank."""
        if rank != (stated := self._first(self._ranks, name, self._rank)):
            raise InputError(
                f"{self.file} gives {name} rank {stated:g}, and its tensors have rank {rank}; restore the file that "
                "belongs to them"
            )
        return self._first(self._alphas, name, self._alpha) / (rank**0.5 if self._fields.get("use_rslora") else rank)

    def _refuse_variants(self) -> None:
        if (kind := self._fields.get("peft_type", "LORA")) != "LORA":
            raise UnsupportedError(f"peft_type in {self.file} is {kind!r:.40}, and only LORA is applied; {MERGE}")
        for name, value in self._fields.items():
            is_variant = (name.startswith("use_") or name.endswith("_config")) and name not in _HARMLESS
            if value and (name in _REFUSED or is_variant):
                meaning = _REFUSED.get(name, "a variant of LoRA")
                raise UnsupportedError(f"{self.file} sets {name!r:.40} ({meaning}), which is not applied; {MERGE}")
        if (start := self._fields.get("init_lora_weights")) not in _STARTS:
            raise UnsupportedError(
                f"init_lora_weights in {self.file} is {start!r:.40}, which may change the model's own weights; {MERGE}"
            )
        if not isinstance(root := self._fields.get("use_rslora"), bool | None):
            raise InputError(f"use_rslora in {self.file} must be true or false, not {root!r:.40}; correct it")

    def _number(self, name: str, value: Any) -> float:
        if type(value) not in (int, float) or not abs(value) < 2**31:
            raise InputError(f"{name} in {self.file} must be a number below 2^31, not {value!r:.40}; correct it")
        return float(value)

    def _patterns(self, name: str) -> list[tuple[Any, float]]:
        given = self._fields.get(name) or {}
        if not isinstance(given, dict) or len(given) > MAX_PATTERNS:
            raise InputError(f"{name} in {self.file} must map up to {MAX_PATTERNS} patterns to numbers; correct it")
        found = []
        for key, value in given.items():
            try:
                if len(key) > MAX_PATTERN_LENGTH or "{" in key:  # compiling a counted repeat takes memory by the count
                    raise ValueError(f"it may have {MAX_PATTERN_LENGTH} characters, and no braces")
                pattern = regex.compile(rf"(.*\.)?({key})$")
            except (regex.error, ValueError, RecursionError) as error:
                raise InputError(
                    f"{name} in {self.file} has the bad pattern {key!r:.60} ({first_line(error)}); correct it"
                ) from None
            found.append((pattern, self._number(name, value)))
        return found

    def _first(self, patterns: list[tuple[Any, float]], name: str, default: float) -> float:
        """As in peft, the first pattern that matches the end of the name decides."""
        end = time.monotonic() + self._seconds_left
        try:
            for pattern, value in patterns:
                if pattern.match(name, timeout=max(end - time.monotonic(), 1e-6)):
                    return value
            return default
        except TimeoutError:
            raise InputError(
                f"the patterns in {self.file} take over {MAX_MATCHING_SECONDS} seconds to match; simplify them"
            ) from None
        finally:
            self._seconds_left = end - time.monotonic()
