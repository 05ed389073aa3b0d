"""OpenAI's chat completions."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from tailbite.engine.answer import Piece
from tailbite.engine.sampling import MOST_LOGPROBS
from tailbite.server import conversation
from tailbite.server.choices import Choices
from tailbite.server.conversation import Message, Part, PartReaders, call, content_of, image_at, text_in
from tailbite.server.exchange import Served, merged
from tailbite.server.fields import Fields
from tailbite.server.logprobs import for_chat
from tailbite.server.wire import new_id

_REASONING = ("reasoning_content", "reasoning")  # clients know one or the other


def _image(part: Fields) -> Part:
    is_bare = isinstance(part.need("image_url", dict, str), str)
    return image_at(part, "image_url") if is_bare else image_at(part.object("image_url"), "url")


_PARTS: PartReaders = {"text": text_in("text"), "image_url": _image, "refusal": text_in("refusal")}


def _message(given: Fields) -> Message:
    role = given.one_of("role", ("system", "developer", "user", "assistant", "tool"))
    message: Message = {"role": role, "content": content_of(given, "content", _PARTS)}
    message |= {key: given.get(key, str) for key in ("name", "tool_call_id") if key in given}
    if role == "assistant":
        given.forbid("function_call", "send it in tool_calls")
        if reasoning := given.get("reasoning_content", str) or given.get("reasoning", str):
            message["reasoning_content"] = reasoning
        for each in given.objects("tool_calls"):
            function = each.object("function")
            made = call(each.get("id", str), function.need("name", str), function.get("arguments", str, dict) or {})
            message.setdefault("tool_calls", []).append(made)
    elif role != "tool":
        given.need("content", str, list)
    return message


def _tool(given: Fields) -> dict[str, Any]:
    given.one_of("type", ("function",), "function")
    function = given.object("function")
    return conversation.tool(function, function.get("parameters", dict))


class Chat(Choices):
    prompt_field = "messages"
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Fields, served: Served) -> None:
        super().__init__(body, served)
        body.forbid("functions", "send them as tools")
        body.forbid("chat_template", "the server uses only the model's own")
        self.prompts = [conversation.for_engine(list(map(_message, conversation.messages_in(body, "messages"))))]
        options = self.options
        options.values |= {"tools": list(map(_tool, body.objects("tools"))) or None, "reason_first": True}
        options.copy("tool_choice", body, "tool_choice", str, dict)
        for name in "parallel_tool_calls", "continue_final_message":
            options.copy(name, body, name, bool)
        if body.get("add_generation_prompt", bool) is False and not options.values.get("continue_final_message"):
            raise body.refusal("add_generation_prompt", "can be false only with continue_final_message")
        options.read_effort(body, "reasoning_effort")
        options.tell_template(body.get("chat_template_kwargs", dict) or {})
        options.fields["template_options"] = "chat_template_kwargs"
        options.read_length(body, "max_completion_tokens" if "max_completion_tokens" in body else "max_tokens")
        options.read_ending(body, "stop")
        top = body.count("top_logprobs", 0, MOST_LOGPROBS) or 0
        options.values["logprobs"] = top if body.get("logprobs", bool) or top else None
        self._calls: Counter[int] = Counter()

    def choice(self, index: int) -> dict[str, Any]:
        answer = self.answers[index]
        calls = [call(new_id("call_"), name, arguments) for name, arguments in answer.tool_calls]
        message = {"role": "assistant", "content": answer.content or (None if calls else "")}
        message |= dict.fromkeys(_REASONING, answer.reasoning) if answer.reasoning else {}
        return {"message": {**message, **({"tool_calls": calls} if calls else {})}, **self._logprobs(answer.pieces)}

    def opening(self) -> str:
        delta = {"role": "assistant", "content": ""}
        return "".join(self.chunk(index, delta=delta) for index in range(len(self.answers)))

    def progress(self, index: int, pieces: Sequence[Piece]) -> str:
        chunks = [{"delta": self._delta(index, kind, text)} for kind, text in merged(pieces)]
        if (scores := self._logprobs(pieces))["logprobs"]:
            chunks = chunks or [{"delta": {}}]
            chunks[-1] |= scores
        return "".join([self.chunk(index, **fields) for fields in chunks])

    def ending(self, index: int) -> str:
        return self.chunk(index, delta={}, finish_reason=self.finish_reason(index))

    def _delta(self, index: int, kind: str, text: str) -> dict[str, Any]:
        if kind == "content":
            return {"content": text}
        if kind == "reasoning":
            return dict.fromkeys(_REASONING, text)
        self._calls[index] += kind == "call"
        added = call(new_id("call_"), text, "") if kind == "call" else {"function": {"arguments": text}}
        return {"tool_calls": [{"index": self._calls[index] - 1, **added}]}

    def _logprobs(self, pieces: Sequence[Piece]) -> dict[str, Any]:
        is_wanted = self.options.values["logprobs"] is not None
        return {"logprobs": {"content": for_chat(self.served.spelling, pieces)} if is_wanted else None}
