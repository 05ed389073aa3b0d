"""What OpenAI's chat and plain completions have in common: several choices, in one envelope or in chunks."""

from abc import abstractmethod
from typing import Any

from tailbite.server.exchange import Exchange, Served
from tailbite.server.fields import Fields
from tailbite.server.limits import MOST_N
from tailbite.server.refusal import Refusal
from tailbite.server.wire import data, dumps, new_id


class Choices(Exchange):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Fields, served: Served) -> None:
        super().__init__(body, served)
        self.n = body.count("n", 1, MOST_N) or 1
        self.options.read_grammar(body)
        self._sends_usage = body.object("stream_options").get("include_usage", bool)
        self._head = {"id": new_id(self.id_prefix), "created": self.created, "model": served.name}
        self._chunk_start = f"data: {dumps({**self._head, 'object': self.chunk_object})[:-1]}"

    @abstractmethod
    def choice(self, index: int) -> dict[str, Any]:
        """The fields of a whole answer that are this protocol's own."""

    def finish_reason(self, index: int) -> str | None:
        answer = self.answers[index]
        return "tool_calls" if answer.finish_reason == "stop" and answer.tool_calls else answer.finish_reason

    def chunk(self, index: int, **fields: Any) -> str:
        choice = {"index": index, "logprobs": None, "finish_reason": None, **fields}
        return f'{self._chunk_start},"choices":[{dumps(choice)}]}}\n\n'

    def whole(self) -> dict[str, Any]:
        choices = [
            {"index": index, **self.choice(index), "finish_reason": self.finish_reason(index)}
            for index in range(len(self.answers))
        ]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    def closing(self) -> str:
        last = {**self._head, "object": self.chunk_object, "choices": [], "usage": self._usage()}
        return f"{data(last) if self._sends_usage else ''}data: [DONE]\n\n"

    def failure(self, refusal: Refusal) -> str:
        return data(refusal.for_openai())

    def _usage(self) -> dict[str, Any]:
        read, cached, written = self.usage()
        counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        return {**counts, "prompt_tokens_details": {"cached_tokens": cached}}
