"""OpenAI's plain completions, to which no template is applied."""

from collections.abc import Sequence
from typing import Any

from tailbite.engine.answer import Piece
from tailbite.engine.sampling import MOST_LOGPROBS
from tailbite.engine.stream import Stream
from tailbite.server.choices import Choices
from tailbite.server.exchange import Served
from tailbite.server.fields import Fields
from tailbite.server.limits import MOST_ANSWERS
from tailbite.server.logprobs import Columns

_USUAL_LENGTH = 16  # OpenAI's


def _prompts(body: Fields) -> list[Any]:
    given = body.need("prompt", str, list)
    prompts = given if given and isinstance(given[0], str | list) and not isinstance(given, str) else [given]
    if not all(isinstance(each, str) or (isinstance(each, list) and {*map(type, each)} <= {int}) for each in prompts):
        raise body.refusal("prompt", "must be a string, a list of token ids, or a list of either")
    return prompts


class Completion(Choices):
    prompt_field = "prompt"
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: Fields, served: Served) -> None:
        super().__init__(body, served)
        self.prompts, options = _prompts(body), self.options
        if (count := len(self.prompts) * self.n) > MOST_ANSWERS:
            raise body.refusal("prompt", f"and n ask for {count} answers, and the limit is {MOST_ANSWERS}")
        body.forbid("suffix", "put the model's own marks for a gap into the prompt")
        if (body.get("best_of", int) or 1) > self.n:
            body.forbid("best_of", "ask for n answers with logprobs, and choose among them")
        options.values.pop("template_options", None)
        options.values["max_new_tokens"] = _USUAL_LENGTH
        options.read_length(body, "max_tokens", least=0)
        options.read_ending(body, "stop")
        self._echoes = bool(body.get("echo", bool))
        self._top = None if body.content.get("logprobs") is False else body.count("logprobs", 0, MOST_LOGPROBS)
        options.values |= {"logprobs": self._top, "prompt_logprobs": self._top if self._echoes else None}
        self._echoed: list[tuple[str, list[int]]] = []
        self._begun: dict[int, Columns] = {}

    def start(self) -> list[Stream]:
        streams, served = super().start(), self.served
        for prompt in self.prompts if self._echoes else ():
            if isinstance(prompt, str):
                self._echoed.append((prompt, served.engine.tokenize(prompt) if self.scores_prompts else []))
            else:
                self._echoed.append((served.decode(prompt), prompt))
        return streams

    def choice(self, index: int) -> dict[str, Any]:
        return self._stretch(index, self.answers[index].pieces)

    def opening(self) -> str:
        return ""

    def progress(self, index: int, pieces: Sequence[Piece]) -> str:
        stretch = self._stretch(index, pieces)
        return self.chunk(index, **stretch) if any(stretch.values()) else ""

    def ending(self, index: int) -> str:
        """An answer of no tokens has still to echo its prompt."""
        return self.chunk(index, **self._stretch(index, []), finish_reason=self.finish_reason(index))

    def _stretch(self, index: int, pieces: Sequence[Piece]) -> dict[str, Any]:
        echo, scores = "", []
        if index not in self._begun:
            self._begun[index] = Columns(self.served.spelling)
            echo, tokens = self._echoed[index // self.n] if self._echoes else ("", [])
            if self.scores_prompts:
                scores.append(self._begun[index].of_prompt(echo, tokens, self.answers[index].prompt_logprobs))
        if self._top is None:
            return {"text": echo + "".join(pieces), "logprobs": None}
        scores.append(self._begun[index].of_pieces(pieces))
        columns = {name: [value for each in scores for value in each[name]] for name in scores[0]}
        return {"text": echo + "".join(pieces), "logprobs": columns}
