"""Anthropic's Messages."""

from collections.abc import Iterator
from typing import Any

from tailbite.server import conversation
from tailbite.server.conversation import Message, Part, PartReaders, content_of, text_in, text_part
from tailbite.server.exchange import Block, InBlocks, Served
from tailbite.server.fields import Fields
from tailbite.server.refusal import Refusal
from tailbite.server.wire import event, new_id

_BILLING = "x-anthropic-billing-header"  # Claude Code's first system block, which differs in each request
_CHOICES = {"auto": "auto", "any": "required", "none": "none", "tool": None}
# For each kind of block: the type of its deltas, and their field.
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def _image(block: Fields) -> Part:
    source = block.object("source")
    if source.get("type", str) != "base64":
        raise source.refusal("type", "must be base64; the server fetches nothing")
    return conversation.image_in(source.need("data", str), source, "data")


def _document(block: Fields) -> Part:
    source = block.object("source")
    source.one_of("type", ("text",))
    return text_part(source.need("data", str))


_TEXT: PartReaders = {"text": text_in("text")}
_PARTS: PartReaders = {**_TEXT, "image": _image, "document": _document}
_RESULTS: PartReaders = {**_PARTS, "tool_reference": text_in("tool_name")}  # of Claude Code's search for tools
_BLOCKS = {
    "system": [*_TEXT],
    "user": [*_PARTS, "tool_result"],
    "assistant": [*_TEXT, "thinking", "redacted_thinking", "tool_use"],
}


def _messages(given: Fields) -> Iterator[Message]:
    """The results of tools are messages of their own, before the rest of the user's."""
    role, content = given.one_of("role", _BLOCKS), given.need("content", str, list)
    message: Message = {"role": role, "content": [text_part(content)] if isinstance(content, str) else []}
    has_results = False
    for block in () if isinstance(content, str) else given.objects("content"):
        kind = block.one_of("type", _BLOCKS[role])
        if kind in _PARTS:
            message["content"].append(_PARTS[kind](block))
        elif kind == "thinking":
            message["reasoning_content"] = message.get("reasoning_content", "") + block.need("thinking", str)
        elif kind == "tool_use":
            made = conversation.call(block.need("id", str), block.need("name", str), block.need("input", dict))
            message.setdefault("tool_calls", []).append(made)
        elif kind == "tool_result":
            result = [text_part("Error:")] * bool(block.get("is_error", bool)) + content_of(block, "content", _RESULTS)
            yield {"role": "tool", "tool_call_id": block.need("tool_use_id", str), "content": result}
            has_results = True
    if message["content"] or not has_results:
        yield message


def _tool(given: Fields) -> dict[str, Any]:
    given.one_of("type", ("custom",), "custom")
    return conversation.tool(given, given.need("input_schema", dict))


def _is_billing(text: str) -> bool:
    return text.startswith(_BILLING) and "\n" not in text.rstrip()


class Messages(InBlocks):
    prompt_field = "messages"

    def __init__(self, body: Fields, served: Served) -> None:
        super().__init__(body, served)
        system = [part for part in content_of(body, "system", _TEXT) if not _is_billing(part["text"])]
        messages = [{"role": "system", "content": system}] if any(part["text"] for part in system) else []
        messages += [message for given in conversation.messages_in(body, "messages") for message in _messages(given)]
        self.prompts, options = [conversation.for_engine(messages)], self.options
        options.values |= {"tools": list(map(_tool, body.objects("tools"))) or None, "reason_first": True}
        options.put("continue_final_message", messages[-1]["role"] == "assistant", body, "messages")
        choice = body.object("tool_choice")
        if choice.content:
            chosen = _CHOICES[choice.one_of("type", _CHOICES)] or conversation.forcing(choice.need("name", str))
            options.values["tool_choice"] = chosen
            options.values["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use", bool)
        options.read_effort(body.object("output_config"), "effort")
        if "thinking" in body:
            options.tell_template({"enable_thinking": body.object("thinking").need("type", str) != "disabled"})
        options.read_format(body, "output_format")
        options.read_format(body.object("output_config"), "format")
        options.read_length(body, "max_tokens")
        options.read_ending(body, "stop_sequences")
        self._id, self._content = new_id("msg_"), list[dict[str, Any]]()

    def opening(self) -> str:
        usage = {"input_tokens": self.answers[0].prompt_tokens, "output_tokens": 0}
        return event("message_start", message=self._message({"stop_reason": None, "stop_sequence": None}, usage))

    def opened(self, block: Block) -> str:
        if block.kind == "call":
            self._content.append({"type": "tool_use", "id": new_id("toolu_"), "name": block.name, "input": {}})
        elif block.kind == "reasoning":
            self._content.append({"type": "thinking", "thinking": "", "signature": ""})
        else:
            self._content.append({"type": "text", "text": ""})
        return event("content_block_start", index=len(self.blocks) - 1, content_block=self._content[-1])

    def grown(self, block: Block, text: str) -> str:
        kind, key = _DELTAS[block.kind]
        return event("content_block_delta", index=len(self.blocks) - 1, delta={"type": kind, key: text})

    def closed(self, block: Block, *, is_whole: bool) -> str:
        if block.kind != "call":
            self._content[-1][_DELTAS[block.kind][1]] = block.text
        elif (arguments := block.arguments) is not None:
            self._content[-1]["input"] = arguments
        elif is_whole:  # with no arguments, the client would run another call than the model meant
            self._content[-1]["input"] = {"arguments": block.text}
        return event("content_block_stop", index=len(self.blocks) - 1)

    def closing(self) -> str:
        return event("message_delta", delta=self._stop(), usage=self._usage()) + event("message_stop")

    def result(self) -> dict[str, Any]:
        return self._message(self._stop(), self._usage())

    def failure(self, refusal: Refusal) -> str:
        return event("error", error=refusal.for_anthropic()["error"])

    def _message(self, stop: dict[str, Any], usage: dict[str, int]) -> dict[str, Any]:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.served.name}
        return {**head, "content": self._content, **stop, "usage": usage}

    def _stop(self) -> dict[str, Any]:
        answer = self.answers[0]
        if answer.finish_reason != "stop":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if answer.stop_string is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": answer.stop_string}
        return {"stop_reason": "tool_use" if answer.tool_calls else "end_turn", "stop_sequence": None}

    def _usage(self) -> dict[str, int]:
        read, cached, written = self.usage()
        cache = {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
        return {"input_tokens": read - cached, **cache, "output_tokens": written}
