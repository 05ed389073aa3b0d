"""How each family with a tower turns an image into tokens, and into the embeddings that take their places."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tailbite.checkpoint.adapting import adapted_tower
from tailbite.checkpoint.origin import source_of
from tailbite.checkpoint.towers import StoredTower, image_processor
from tailbite.errors import InputError, UnsupportedError


class Prepared(NamedTuple):
    text: str  # what takes the place of the template's placeholder
    inputs: dict[str, Any]  # of the tower
    grid: tuple[int, int] | None = None  # its tokens' rows and columns, for M-RoPE


class Vision:
    """`token` is the one that embeddings replace, and `placeholder` the text that a template writes for an image."""

    two_way = False  # whether some layers let an image's tokens see its later ones

    def __init__(self, model: PreTrainedModel, tokenizer: Any) -> None:
        self._model, self._tokenizer, self._source = model, tokenizer, source_of(model)
        self._config = self._source.config
        self._processor = image_processor(self._source)
        self.token: int = self._config.image_token_id
        self.placeholder = self.token_text = self._text("image_token_id")

    @property
    def marker(self) -> str:
        """All that the family's own template writes for an image."""
        return self.placeholder

    def prepare(self, image: Any) -> Prepared:
        raise NotImplementedError

    def embed(self, inputs: dict[str, Any]) -> list[Tensor]:
        """The embeddings of an image's tokens, and then what is added to them after each of the first blocks."""
        found = self._model.base_model.get_image_features(**self._placed(inputs), return_dict=True).pooler_output
        return [torch.cat([part.flatten(0, -2) for part in found])]

    def _placed(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return {name: tensor.to(self._model.device) for name, tensor in inputs.items()}

    def _process(self, image: Any, **options: Any) -> dict[str, Any]:
        found = dict(self._processor([image], return_tensors="pt", **options))
        return found | {"pixel_values": found["pixel_values"].to(self._model.dtype)}

    def _text(self, field: str) -> str:
        number = getattr(self._config, field, None)
        if (token := self._tokenizer.added_tokens_decoder.get(number)) is None:
            raise InputError(f"{field} in config.json is {number}, which is not a control token; restore the tokenizer")
        return token.content


def _lacks_tower(model: PreTrainedModel) -> bool:
    return not hasattr(model.base_model, "visual")


def _stored_tower(model: PreTrainedModel) -> StoredTower:
    return StoredTower(source_of(model), model.dtype)


class _Qwen(Vision):
    """Qwen3.5 is loaded without its tower."""

    def __init__(self, model: PreTrainedModel, tokenizer: Any) -> None:
        self._stored = _stored_tower(model) if _lacks_tower(model) else None
        super().__init__(model, tokenizer)

    @property
    def marker(self) -> str:
        return self._text("vision_start_token_id") + self.placeholder + self._text("vision_end_token_id")

    def prepare(self, image: Any) -> Prepared:
        inputs = self._process(image)
        rows, columns = (inputs["image_grid_thw"][0, 1:] // self._config.vision_config.spatial_merge_size).tolist()
        return Prepared(self.placeholder * (rows * columns), inputs, (rows, columns))

    def embed(self, inputs: dict[str, Any]) -> list[Tensor]:
        inputs = self._placed(inputs)
        found = self._tower(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"], return_dict=True)
        return [found.pooler_output, *(getattr(found, "deepstack_features", None) or ())]

    @cached_property
    def _tower(self) -> nn.Module:
        model = self._model
        return adapted_tower(model, self._stored.read(model.device)) if self._stored else model.base_model.visual


class _Gemma3(Vision):
    two_way = True

    def __init__(self, model: PreTrainedModel, tokenizer: Any) -> None:
        super().__init__(model, tokenizer)
        self.placeholder = self._text("boi_token_id")

    def prepare(self, image: Any) -> Prepared:
        tokens = self.token_text * self._config.mm_tokens_per_image
        pixels = self._process(image, do_pan_and_scan=False)["pixel_values"]
        return Prepared(f"\n\n{self.placeholder}{tokens}{self._text('eoi_token_id')}\n\n", {"pixel_values": pixels})


class _Gemma4(Vision):
    two_way = True

    def prepare(self, image: Any) -> Prepared:
        inputs = self._process(image)
        tokens = self.placeholder * int(inputs.pop("num_soft_tokens_per_image")[0])
        return Prepared(self._text("boi_token_id") + tokens + self._text("eoi_token_id"), inputs)


class _Pixtral(Vision):
    def prepare(self, image: Any) -> Prepared:
        side = self._config.vision_config.patch_size * self._config.spatial_merge_size
        inputs = self._process(image, patch_size=side)
        inputs["image_sizes"] = torch.as_tensor(inputs["image_sizes"])
        rows, columns = (inputs["image_sizes"][0] // side).tolist()
        return Prepared("[IMG_BREAK]".join([self.placeholder * columns] * rows) + "[IMG_END]", inputs)


class _Idefics(Vision):
    """SmolVLM sees a large image as a grid of tiles, and then whole."""

    def prepare(self, image: Any) -> Prepared:
        inputs, tower = self._process(image, return_row_col_info=True), self._config.vision_config
        rows, columns = (int(inputs.pop(name)[0][0]) for name in ("rows", "cols"))
        count = (tower.image_size // tower.patch_size) ** 2 // self._config.scale_factor**2
        edge, tile = "<fake_token_around_image>", self.placeholder * count
        lines = ["".join(f"{edge}<row_{y + 1}_col_{x + 1}>{tile}" for x in range(columns)) for y in range(rows)]
        tiles = "\n".join(lines) + "\n\n" if lines else ""
        return Prepared(f"{tiles}{edge}<global-img>{tile}{edge}", inputs)


_VISIONS: dict[str, type[Vision]] = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_vl", "qwen3_vl_moe"), _Qwen),
    **dict.fromkeys(("idefics3", "smolvlm"), _Idefics),
    "gemma3": _Gemma3,
    "gemma4": _Gemma4,
    "mistral3": _Pixtral,
}


def unread_bytes(model: PreTrainedModel) -> int:
    """Of a tower that the first image would bring in."""
    if _VISIONS.get(model.config.model_type) is not _Qwen or not _lacks_tower(model):
        return 0
    try:
        return _stored_tower(model).nbytes
    except InputError:
        return 0


def vision_of(model: PreTrainedModel, tokenizer: Any, is_fused: bool) -> Vision:
    kind, has_tower = _VISIONS.get(model.config.model_type), getattr(model.config, "vision_config", None)
    if kind is None and has_tower:
        raise UnsupportedError(f"images are not served for {model.config.model_type}; use model.generate")
    if kind is None or not (has_tower or kind is _Qwen):
        raise InputError(f"{type(model).__name__} has no tower for images; give it text alone")
    if not is_fused:
        raise UnsupportedError("this model is not fused, so the engine cannot show it images; use model.generate")
    return kind(model, tokenizer)
