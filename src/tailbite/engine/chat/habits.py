"""What a chat template does with each kind of conversation, found by trying it once."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from tailbite.engine.chat.formats import CHANNELS, FORMATS, HARMONY, HERMES, PROBE, THINKINGS, Format, Thinking, words
from tailbite.engine.chat.history import REASONING, Turn
from tailbite.engine.chat.options import EFFORTS
from tailbite.engine.text import render, render_chat
from tailbite.errors import InputError

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": PROBE, "description": "tailbitetool", "parameters": _PARAMETERS}}


def _says(*roles: str) -> list[Turn]:
    return [{"role": role, "content": f"tailbite{role}{number}"} for number, role in enumerate(roles)]


class Habits:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, template = tokenizer, tokenizer.chat_template or ""
        self.source = "\n".join(template.values()) if isinstance(template, Mapping) else template

    def _shown(self, turns: list[Turn], tool: Mapping[str, Any] | None = None) -> str:
        """Empty if the template refuses them, or leaves one out."""
        try:
            return render_chat(self._tokenizer, turns, tools=tool and [tool])
        except InputError:
            return ""

    def _keeps_order(self, turns: list[Turn]) -> bool:
        text = self._shown(turns).lower()
        places = [text.find(turn["content"]) for turn in turns]
        return bool(text) and places == sorted(places)

    def _calling(self, *ids: str, said: str = "", as_text: bool | None = None) -> str:
        as_text = self.wants_json_text if as_text is None else as_text
        function = {"name": PROBE, "arguments": '{"key": "tailbitevalue"}' if as_text else {"key": "tailbitevalue"}}
        calls = [{"id": each, "type": "function", "function": function} for each in ids]
        results = [{"role": "tool", "tool_call_id": each, "content": "tailbiteresult"} for each in ids]
        turns = [*_says("user"), {"role": "assistant", "content": said, "tool_calls": calls}, *results]
        return self._shown(turns + _says("assistant", "user"), _TOOL)

    @cached_property
    def takes_parts(self) -> bool:
        parts = [{"type": "text", "text": f"tailbite{number}"} for number in range(2)]
        text = self._shown([{"role": "user", "content": parts}]).lower()
        return all(part["text"] in text for part in parts) and "'type'" not in text

    @cached_property
    def shown_image(self) -> str:
        return self._shown([{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "tailbite"}]}])

    @cached_property
    def refuses_system(self) -> bool:
        try:
            return not render(self._tokenizer, _says("system", "user"))
        except InputError:
            return True

    @cached_property
    def keeps_system(self) -> bool:
        return bool(self._shown(_says("system", "user")))

    @cached_property
    def keeps_later_systems(self) -> bool:
        return self._keeps_order(_says("system", "system", "user", "system", "assistant", "system", "user", "system"))

    @cached_property
    def keeps_neighbours(self) -> bool:
        """Two messages of one role in a row."""
        return self._keeps_order(_says("user", "user", "assistant", "assistant", "user"))

    @cached_property
    def lists_tools(self) -> bool:
        return "tailbitetool" in self._shown(_says("user"), _TOOL)

    @cached_property
    def takes_bare_tools(self) -> bool:
        """With no description and no parameters."""
        return bool(self._shown(_says("user"), {"type": "function", "function": {"name": PROBE}}))

    @cached_property
    def wants_json_text(self) -> bool:
        text = self._calling("call00001", as_text=False)
        return "tailbitevalue" not in text or "'tailbitevalue'" in text

    @cached_property
    def takes_any_id(self) -> bool:
        return bool(self._calling("call_1"))

    @cached_property
    def keeps_several_calls(self) -> bool:
        return bool(self._calling("call00001", "call00002"))

    @cached_property
    def keeps_text_before_calls(self) -> bool:
        return "tailbitevalue" in self._calling("call00001", said="tailbitesaid").partition("tailbitesaid")[2]

    @cached_property
    def _own_format(self) -> Format | None:
        text = self._calling("call00001")
        text = text.partition("tailbiteuser0")[2] if text else self.source
        return next((form for form in FORMATS if all(sign in text for sign in form.signs)), None)

    @property
    def format(self) -> Format:
        return self._own_format or HERMES

    @cached_property
    def knows_tools(self) -> bool:
        """Whether it writes calls, and in a format that can be read."""
        return bool(self._own_format and self._calling("call00001"))

    @cached_property
    def thinking(self) -> Thinking | None:
        if CHANNELS.answering in self.source or self.format is HARMONY:
            return CHANNELS
        added = {token.content for token in self._tokenizer.added_tokens_decoder.values()}
        kinds = [kind for kind in THINKINGS if kind is not CHANNELS]
        named = [kind for kind in kinds if kind.closing in self.source or words(kind.opening)[0] in self.source]
        return next(iter(named + [kind for kind in kinds if kind.closing in added]), None)

    @cached_property
    def shows_reasoning(self) -> bool:
        """That of a last answer, given apart from its content."""
        question, answer = _says("user", "assistant")
        answer |= dict.fromkeys(REASONING, "tailbitethought")
        return "tailbitethought" in self._thoughtful([question, answer], prompting=False)

    @cached_property
    def opens_thinking(self) -> bool:
        """Whether its prompts can, so that an earlier answer may end a reasoning that it did not begin."""
        return self.thinking is not None and self._thoughtful(_says("user")).rstrip().endswith(self.thinking.opening)

    def with_known_effort(self, variables: dict[str, Any]) -> dict[str, Any]:
        """An effort that the template refuses becomes the nearest that it takes, or the higher of two."""
        if (effort := variables.get("reasoning_effort")) not in EFFORTS or not self._efforts:
            return variables
        nearest = min(reversed(self._efforts), key=lambda place: abs(place - EFFORTS.index(effort)))
        return variables | {"reasoning_effort": EFFORTS[nearest]}

    @cached_property
    def _efforts(self) -> list[int]:
        return [place for place, each in enumerate(EFFORTS) if self._thoughtful(_says("user"), reasoning_effort=each)]

    def _thoughtful(self, turns: list[Turn], *, prompting: bool = True, **more: str) -> str:
        variables = {"enable_thinking": True, "thinking": True, **more}
        try:
            return render(self._tokenizer, turns, prompting=prompting, variables=variables)
        except InputError:
            return ""
