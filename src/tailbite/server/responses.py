"""OpenAI's Responses, with nothing stored between two requests."""

from itertools import count
from typing import Any

from tailbite.server import conversation
from tailbite.server.exchange import Block, InBlocks, Served
from tailbite.server.fields import Fields
from tailbite.server.refusal import Refusal
from tailbite.server.response_input import Declared, ResponseInput, flat_name
from tailbite.server.wire import event, new_id

# For each type of item: what its events are called, and the field that holds its text.
_TEXTS = {
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


class Responses(InBlocks):
    prompt_field = "input"

    def __init__(self, body: Fields, served: Served) -> None:
        super().__init__(body, served)
        for key in "previous_response_id", "conversation", "prompt", "background":
            body.forbid(key, "the server stores nothing, so send all items in input and wait for the answer")
        body.forbid("top_logprobs", "use /v1/chat/completions")
        given, options = ResponseInput(body), self.options
        self.prompts, self._declared = [conversation.for_engine(given.messages)], given.declared
        options.values |= {"tools": given.tools or None, "reason_first": True}
        options.copy("tool_choice", body, "tool_choice", str, dict)
        if isinstance(options.values.get("tool_choice"), dict):
            choice = body.object("tool_choice")
            choice.one_of("type", ("function", "custom"))
            name = flat_name(choice.need("name", str), choice.get("namespace", str))
            options.values["tool_choice"] = conversation.forcing(name)
        options.copy("parallel_tool_calls", body, "parallel_tool_calls", bool)
        options.read_effort(body.object("reasoning"), "effort")
        options.read_format(body.object("text"), "format")
        options.read_length(body, "max_output_tokens")
        options.read_ending(body, "stop")
        self._head = {
            "id": new_id("resp_"), "object": "response", "created_at": self.created, "model": served.name,
            "instructions": body.get("instructions", str), "tools": body.items("tools", dict),
            "tool_choice": body.content.get("tool_choice") or "auto",
            "parallel_tool_calls": body.content.get("parallel_tool_calls") is not False,
            "temperature": options.values["temperature"], "top_p": options.values.get("top_p", 1.0),
            "max_output_tokens": options.values["max_new_tokens"], "metadata": body.get("metadata", dict) or {},
            "store": False, "error": None, "incomplete_details": None, "usage": None,
        }  # fmt: skip
        self._output: list[dict[str, Any]] = []
        self._numbers = count()

    def opening(self) -> str:
        response = {**self._head, "status": "in_progress", "output": []}
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def opened(self, block: Block) -> str:
        self._output.append(item := {**self._item(block), "status": "in_progress"})
        added = self._event("output_item.added", output_index=len(self._output) - 1, item=item)
        return added + (self._within("content_part.added", part=self._part("")) if "content" in item else "")

    def grown(self, block: Block, text: str) -> str:
        """A custom tool's text is known only once the JSON around it is whole."""
        return "" if self._output[-1]["type"] == "custom_tool_call" else self._of_text("delta", delta=text)

    def closed(self, block: Block, *, is_whole: bool) -> str:
        item, text, events = self._output[-1], block.text, []
        if item["type"] == "custom_tool_call":
            text = given if isinstance(given := (block.arguments or {}).get("input"), str) else text
            events.append(self._of_text("delta", delta=text))
        key = _TEXTS[item["type"]][1]
        events.append(self._of_text("done", **{key: text}, **({"name": item["name"]} if "name" in item else {})))
        if "content" in item:
            item["content"] = [self._part(text)]
            events.append(self._within("content_part.done", part=item["content"][0]))
        else:
            item[key] = text
        item["status"] = "completed" if is_whole else "incomplete"
        return "".join(events) + self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def closing(self) -> str:
        response = self.result()
        return self._event(response["status"], response=response)

    def result(self) -> dict[str, Any]:
        (read, cached, written), answer = self.usage(), self.answers[0]
        thought = sum(any(kind == "reasoning" for kind, _ in piece.events) for piece in answer.pieces)
        usage = {
            "input_tokens": read, "output_tokens": written, "total_tokens": read + written,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": min(thought, written)},
        }  # fmt: skip
        response = {**self._head, "status": "completed", "output": self._output, "usage": usage}
        cut_off = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response if answer.finish_reason == "stop" else response | cut_off

    def failure(self, refusal: Refusal) -> str:
        error = {"code": "invalid_prompt" if refusal.status == 400 else "server_error", "message": refusal.message}
        return self._event("failed", response={**self._head, "status": "failed", "output": [], "error": error})

    def _item(self, block: Block) -> dict[str, Any]:
        if block.kind == "content":
            return {"id": new_id("msg_"), "type": "message", "role": "assistant", "content": []}
        if block.kind == "reasoning":
            return {"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": []}
        name, namespace, is_custom = self._declared.get(block.name, Declared(block.name))
        kind = "custom_tool_call" if is_custom else "function_call"
        item = {"id": new_id("fc_"), "type": kind, "call_id": new_id("call_"), "name": name, _TEXTS[kind][1]: ""}
        return {**item, "namespace": namespace} if namespace else item

    def _part(self, text: str) -> dict[str, Any]:
        kind = self._output[-1]["type"]
        return {"type": _TEXTS[kind][0], "text": text, **({"annotations": []} if kind == "message" else {})}

    def _of_text(self, stage: str, **fields: Any) -> str:
        kind = self._output[-1]["type"]
        return self._within(f"{_TEXTS[kind][0]}.{stage}", **fields, **({"logprobs": []} if kind == "message" else {}))

    def _within(self, kind: str, **fields: Any) -> str:
        """An event of the last item."""
        item = self._output[-1]
        place = {"content_index": 0} if "content" in item else {}
        return self._event(kind, item_id=item["id"], output_index=len(self._output) - 1, **place, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        return event(f"response.{kind}", sequence_number=next(self._numbers), **fields)
