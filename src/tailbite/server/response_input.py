"""The items and tools of OpenAI's Responses, as messages and functions."""

from typing import Any, NamedTuple

from tailbite.server import conversation
from tailbite.server.conversation import Message, PartReaders, content_of, image_at, text_in, text_part
from tailbite.server.fields import Fields

_PARTS: PartReaders = {
    **dict.fromkeys(("input_text", "output_text", "text"), text_in("text")),
    "refusal": text_in("refusal"),
    "input_image": lambda part: image_at(part, "image_url"),
}
_THOUGHTS: PartReaders = dict.fromkeys(("reasoning_text", "summary_text", "text"), text_in("text"))
_CALLS = ("function_call", "custom_tool_call")
_ITEMS = ("message", "reasoning", *_CALLS, *(f"{kind}_output" for kind in _CALLS), "additional_tools")
_HOSTED = ("web_search", "web_search_preview", "image_generation")  # Codex offers them unasked; only OpenAI runs them
_ONE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Declared(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False  # it takes one text, not an object


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class ResponseInput:
    def __init__(self, body: Fields) -> None:
        self.messages: list[Message] = []
        self.tools: list[dict[str, Any]] = []
        self.declared: dict[str, Declared] = {}  # by the name that the model sees
        self._add_tools(body)
        if instructions := body.get("instructions", str):
            self.messages.append({"role": "system", "content": [text_part(instructions)]})
        if isinstance(text := body.need("input", str, list), str):
            self.messages.append({"role": "user", "content": [text_part(text)]})
        else:
            for item in conversation.messages_in(body, "input"):
                self._add(item)
        if not self.messages:
            raise body.refusal("input", "has no message")

    def _add(self, item: Fields) -> None:
        kind = item.one_of("type", _ITEMS, "message")
        if kind == "additional_tools":
            self._add_tools(item)
        elif kind == "message":
            role = item.one_of("role", ("system", "developer", "user", "assistant"))
            item.need("content", str, list)
            message = self._turn() if role == "assistant" else self._begin(role)
            message["content"] += content_of(item, "content", _PARTS)
        elif kind == "reasoning":
            if parts := content_of(item, "content", _THOUGHTS) or content_of(item, "summary", _THOUGHTS):
                turn = self._turn()
                texts = [turn.get("reasoning_content"), *(part["text"] for part in parts)]
                turn["reasoning_content"] = "\n".join(filter(None, texts))
        elif kind in _CALLS:
            name = flat_name(item.need("name", str), item.get("namespace", str))
            given = item.need("arguments", str) if kind == "function_call" else {"input": item.need("input", str)}
            self._turn().setdefault("tool_calls", []).append(conversation.call(item.need("call_id", str), name, given))
        else:
            result = {"tool_call_id": item.need("call_id", str), "content": content_of(item, "output", _PARTS)}
            self._begin("tool").update(result)

    def _begin(self, role: str) -> Message:
        self.messages.append({"role": role, "content": []})
        return self.messages[-1]

    def _turn(self) -> Message:
        """The reasoning, the text and the calls of one answer come as several items."""
        is_open = self.messages and self.messages[-1]["role"] == "assistant"
        return self.messages[-1] if is_open else self._begin("assistant")

    def _add_tools(self, source: Fields, namespace: str | None = None) -> None:
        for given in source.objects("tools"):
            kind = given.one_of("type", ("function", "custom", *(() if namespace else ("namespace", *_HOSTED))))
            if kind == "namespace":
                self._add_tools(given, given.need("name", str))
            elif kind not in _HOSTED:
                declared = Declared(given.need("name", str), namespace, kind == "custom")
                changed = {"name": flat_name(declared.name, namespace)}
                if grammar := given.object("format").get("definition", str):
                    said = given.get("description", str) or ""
                    changed["description"] = f"{said}\nThe input follows this grammar:\n{grammar}".lstrip()
                parameters = _ONE_TEXT if declared.is_custom else given.get("parameters", dict)
                self.tools.append(conversation.tool(given, parameters, **changed))
                self.declared[changed["name"]] = declared
