"""From a conversation and its tools to the tokens of a prompt."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from tailbite.engine.chat import history
from tailbite.engine.chat.formats import CHANNELS, FORMATS, GEMMA_QUOTE, THINKINGS, to_json, words
from tailbite.engine.chat.habits import Habits
from tailbite.engine.chat.history import REASONING, Turn
from tailbite.engine.chat.options import ChatOptions
from tailbite.engine.chat.reader import Expected, Reader
from tailbite.engine.chat.shield import Shield, new_mark
from tailbite.engine.images.prompt import Images
from tailbite.engine.text import Message, render_chat
from tailbite.errors import InputError, blaming

_SYNTAX = "".join(
    [*(form.write([("f", {"a": "b"})]) for form in FORMATS), *map("".join, THINKINGS), GEMMA_QUOTE, "<tool_response>"]
)
_NO_PARAMETERS = {"type": "object", "properties": {}}


class Encoded(NamedTuple):
    tokens: list[int]
    expected: Expected


class Template:
    """The chat template of one tokenizer, for any thread."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._habits = tokenizer, Habits(tokenizer)

    @cached_property
    def _shield(self) -> Shield:
        return Shield(self._tokenizer, self._habits.source + _SYNTAX)

    def encode(
        self, messages: Sequence[Message], options: ChatOptions | None = None,
        check_size: Callable[[str], object] = len, images: Images | None = None,
    ) -> Encoded:  # fmt: skip
        """`check_size` may refuse the text of the prompt before it is tokenized."""
        options, mark, habits = options or ChatOptions(), new_mark(), self._habits
        with blaming("messages"):
            turns = history.tidied(messages)
            if images is not None:
                images.take(turns, lambda: habits.shown_image)
            check_size("".join(history.texts_of(turns)))
            try:
                text, is_open = self._text(turns, options, mark)
            except InputError as error:
                error.args = (str(error).replace(mark, ""),)
                raise
            check_size(text.replace(mark, ""))
            tokens = self._shield.encode(text if images is None else images.spelled_out(text), mark)
        thinking, end = habits.thinking, text.rstrip()
        expected = Expected(
            thinking=thinking, format=habits.format, one_call=options.is_single,
            tools={name: function.get("parameters", {}) for name, function in options.callable.items()},
        )  # fmt: skip
        if is_open or (thinking and end.endswith(thinking.opening)):
            return Encoded(tokens, replace(expected, start="reasoning"))
        if options.continue_final_message and turns[-1]["content"]:
            return Encoded(tokens, replace(expected, start="content"))
        is_closed = thinking and thinking is not CHANNELS and end.endswith(thinking.closing)
        return Encoded(tokens, replace(expected, thinking=None) if is_closed else expected)

    def _text(self, turns: list[Turn], options: ChatOptions, mark: str) -> tuple[str, bool]:
        """The prompt with its marks, and whether it ends within a reasoning of the caller's."""
        habits, hide = self._habits, self._shield.hide
        tools = [] if options.tool_choice == "none" else list(options.functions.values())
        tools = hide([{"type": "function", "function": function} for function in tools], mark)
        variables, failures = hide(habits.with_known_effort(options.variables), mark), []
        for (is_native, is_listed), opened in product(self._ways(turns, bool(tools)), history.openings(turns)):
            own = self._hidden(opened, mark, as_text=is_native and habits.wants_json_text)
            try:
                thought, end = self._unfinished(own) if options.continue_final_message else (None, None)
                own = self._adapted(own, [] if is_listed else tools, is_native)
                listed = self._listed(tools) if is_listed else None
                text = render_chat(self._tokenizer, own, prompting=not end, tools=listed, variables=variables)
            except InputError as error:
                failures.append(error)
                continue
            if thought and (opening := habits.thinking and habits.thinking.opening):
                return text + (thought[len(opening) :].lstrip() if text.rstrip().endswith(opening) else thought), True
            return text.partition(end)[0] if end else text, False
        raise failures[0]

    def _ways(self, turns: list[Turn], has_tools: bool) -> Iterator[tuple[bool, bool]]:
        """Whether the template is left to write the calls and results, and to list the tools. The best way is first."""
        habits = self._habits
        has_calls = any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns)
        if not has_calls and not has_tools:
            yield False, False
            return
        listings = (True, False) if has_tools and habits.knows_tools and habits.lists_tools else (False,)
        for is_listed in listings:
            if has_calls and (habits.knows_tools or not has_tools):
                yield True, is_listed
            if not has_calls or habits.thinking is not CHANNELS:  # whose calls cannot stand within a message
                yield False, is_listed

    def _listed(self, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if self._habits.takes_bare_tools:
            return tools
        blanks = {"description": "", "parameters": _NO_PARAMETERS}
        return [{**t, "function": t["function"] | (blanks | t["function"])} for t in tools]

    def _hidden(self, turns: list[Turn], mark: str, *, as_text: bool) -> list[Turn]:
        """A copy in which only the marks around an earlier answer's reasoning can become control tokens."""
        thinking, hide = self._habits.thinking, self._shield.hide
        turns = [self._parted(turn) if self._is_raw(turn) else turn for turn in turns]
        hidden = hide(turns if as_text else history.with_parsed_arguments(turns), mark)
        for turn, copy in zip(turns, hidden, strict=True):
            if thinking and self._is_raw(turn):
                opening = words(thinking.opening)[0]
                for each in [opening] * turn["content"].lstrip().startswith(opening) + [thinking.closing]:
                    copy["content"] = copy["content"].replace(hide(each, mark), each, 1)
        return hidden

    def _is_raw(self, turn: Turn) -> bool:
        """Whether it is an answer as the model wrote it, with its reasoning. Another may quote the closing mark."""
        thinking, text = self._habits.thinking, turn["content"]
        if not thinking or turn["role"] != "assistant" or not isinstance(text, str) or REASONING[0] in turn:
            return False
        before, closing, _ = text.partition(thinking.closing)
        is_closed = bool(closing) and not before.endswith((" ", "`", '"', "'"))
        opening = "<|channel|>" if thinking is CHANNELS else words(thinking.opening)[0]
        return text.lstrip().startswith(opening) or (is_closed and self._habits.opens_thinking)

    def _parted(self, turn: Turn) -> Turn:
        """With its reasoning apart, if the template wants it so."""
        habits, thinking, text = self._habits, self._habits.thinking, turn["content"]
        if thinking is not CHANNELS and not (thinking and thinking.closing in text and habits.shows_reasoning):
            return turn
        events = Reader(Expected(thinking=thinking, start="reasoning")).push(text, is_last=True)
        reasoning, content = ("".join(e.text for e in events if e.kind == kind) for kind in ("reasoning", "content"))
        return {**turn, **dict.fromkeys(REASONING, reasoning), "content": content}

    def _unfinished(self, turns: list[Turn]) -> tuple[str | None, str | None]:
        """Readies the last message to be continued.

        An unfinished reasoning is taken out and returned. Other content gets a mark at its end, which is returned.
        """
        last, thinking = turns[-1], self._habits.thinking
        text = history.flattened(last["content"])
        if last["role"] != "assistant" or "tool_calls" in last or not isinstance(text, str) or len(turns) < 2:
            raise InputError("only a text of the assistant can be continued, and the last message is not one; add one")
        if thinking and not text and last.get(REASONING[0]):
            text = thinking.opening + "\n" * (thinking is not CHANNELS) + last[REASONING[0]]
        elif text and not (thinking and text.lstrip().startswith(thinking.opening) and thinking.closing not in text):
            last["content"] = text + (end := new_mark())
            return None, end
        turns.pop()
        return text.lstrip(), None

    def _adapted(self, turns: list[Turn], unlisted: list[dict[str, Any]], is_native: bool) -> list[Turn]:
        """Changed as little as the template needs, and with a description of the tools that it does not list."""
        habits = self._habits
        for turn in turns:
            if isinstance(turn["content"], list) and (turn["role"] != "user" or not habits.takes_parts):
                turn["content"] = history.flattened(turn["content"])
        is_rewritten = not is_native and any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns)
        if is_rewritten:
            turns = history.merged(history.with_calls_as_text(turns, habits.format))
        elif is_native:
            turns = turns if habits.keeps_text_before_calls else history.with_text_apart(turns)
            turns = turns if habits.keeps_several_calls else history.with_single_calls(turns)
            turns = turns if habits.takes_any_id else history.with_short_ids(turns)
        opening = history.first_spoken(turns)
        if unlisted:
            described = {"role": "system", "content": self._description(unlisted)}
            turns, opening = [history.merge([*turns[:opening], described]), *turns[opening:]], 1
        if any(turn["role"] == "system" for turn in turns[1:]) and not self._keeps_systems_of(turns):
            turns = [history.merge(turns[:opening]), *turns[opening:]] if opening else turns
            turns = history.with_system_as_user(turns, start=1)
        if opening and (habits.refuses_system or (unlisted and not habits.keeps_system)):
            turns = history.with_system_as_user(turns, start=0)
        return history.merged(turns) if history.has_neighbours(turns) and not habits.keeps_neighbours else turns

    def _keeps_systems_of(self, turns: list[Turn]) -> bool:
        """A template that demands alternation does not count the system's messages."""
        habits, spoken = self._habits, [turn for turn in turns if turn["role"] != "system"]
        return habits.keeps_later_systems and (not history.has_neighbours(spoken) or habits.keeps_neighbours)

    def _description(self, tools: list[dict[str, Any]]) -> str:
        listing = "\n".join(to_json(tool["function"]) for tool in tools)
        example = self._habits.format.write([("function_name", {"parameter_name": "value"})])
        return (
            f"You can call these functions:\n{listing}\n\n"
            f"To call one, write the following, and its result will come in the next message:\n{example}"
        )
