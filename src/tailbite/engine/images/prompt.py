"""The images of one conversation: out of its messages, into its text, and to their places among its tokens."""

from collections.abc import Callable, Sequence
from functools import partial
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np

from tailbite.engine.chat.history import Turn
from tailbite.engine.chat.shield import new_mark
from tailbite.engine.images.placed import PlacedImage
from tailbite.engine.images.reading import read_image
from tailbite.errors import InputError, TooLongError
from tailbite.families.vision import Prepared, Vision

MOST_IMAGES = 64
IMAGE = {"type": "image"}  # as templates know it


class _Taken(NamedTuple):
    prepared: Prepared
    tokens: int
    mark: int


class Images:
    """`vision` is called only if there is an image. They may have `room` tokens in all."""

    def __init__(self, vision: Callable[[], Vision], room: int) -> None:
        self._vision, self._room, self._stand_in = vision, room, new_mark()
        self._taken: list[_Taken] = []

    def take(self, turns: list[Turn], shown: Callable[[], str]) -> None:
        """Leaves a part that the template can write. `shown` is what that makes of a user's message with an image."""
        for turn in (turn for turn in turns if isinstance(turn["content"], list)):
            for place, part in enumerate(turn["content"]):
                if part.get("type") != "text":
                    self._taken.append(self._prepared(part))
                    is_known = turn["role"] == "user" and shown().count(self._vision().placeholder) == 1
                    turn["content"][place] = IMAGE if is_known else {"type": "text", "text": self._stand_in}

    def _prepared(self, part: dict[str, Any]) -> _Taken:
        if part.get("type") != "image" or "image" not in part:
            raise InputError(
                f'a part of type {part.get("type")!r:.40} cannot be read; give a text, or {{"type": "image", "image": '
                "the bytes of its file}"
            )
        vision, number = self._vision(), len(self._taken) + 1
        if number > MOST_IMAGES:
            raise InputError(f"the conversation has more than {MOST_IMAGES} images; leave some out")
        try:
            image = read_image(part["image"])
            prepared = vision.prepare(image)
        except ValueError as error:
            raise InputError(f"image {number}: {error}") from None
        tokens = prepared.text.count(vision.token_text)
        if (total := tokens + sum(each.tokens for each in self._taken)) > self._room:
            message = f"the images alone take {total} tokens, but there is room for {self._room}; scale them down"
            raise TooLongError(message, total, self._room)
        digest = blake2b(image.tobytes(), digest_size=7, salt=image.width.to_bytes(4))
        return _Taken(prepared, tokens, -1 - int.from_bytes(digest.digest()))

    def spelled_out(self, text: str) -> str:
        """The template's text with all tokens of each image."""
        if not self._taken:
            return text
        first, *others = text.replace(self._stand_in, self._vision().marker).split(self._vision().placeholder)
        self._check(len(others), len(self._taken))
        return first + "".join(each.prepared.text + rest for each, rest in zip(self._taken, others, strict=True))

    def placed(self, tokens: Sequence[int]) -> list[PlacedImage]:
        if not self._taken:
            return []
        vision, images, shift = self._vision(), [], 0
        places = np.flatnonzero(np.asarray(tokens) == vision.token)
        self._check(len(places), sum(each.tokens for each in self._taken))
        for (_, inputs, grid), count, mark in self._taken:
            own, places = places[:count], places[count:]
            shift += max(grid) - count if grid else 0
            images.append(PlacedImage(own, mark, partial(vision.embed, inputs), grid, vision.two_way, shift))
        return images

    @staticmethod
    def _check(found: int, wanted: int) -> None:
        if found != wanted:
            raise InputError("the chat template does not keep one place for each image; put them in user messages")
