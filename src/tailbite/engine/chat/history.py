"""Messages as clients send them, brought into one shape; and the changes of that shape that some templates need."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, groupby, pairwise
from typing import Any, TypeAlias

from tailbite.engine.chat.formats import Format
from tailbite.engine.chat.options import as_json, check_depth
from tailbite.errors import InputError

# A role, and content that is a text or a list of parts. Any `tool_calls` are not empty, and all have ids.
Turn: TypeAlias = dict[str, Any]

MOST_MESSAGES = 8192
MOST_ENTRIES = 1 << 16  # parts and calls, in all messages together
REASONING = ("reasoning_content", "reasoning", "thinking")  # templates differ in which they read
_ROLES = ("system", "developer", "user", "assistant", "tool")


def tidied(messages: Sequence[Any]) -> list[Turn]:
    if len(messages) > MOST_MESSAGES:
        raise InputError(f"the conversation has {len(messages)} messages, and the limit is {MOST_MESSAGES}")
    if not all(isinstance(each, Mapping) and isinstance(each.get("role"), str) for each in messages):
        raise InputError("each message of a conversation must be a dictionary with a role")
    lists = (each.get(key) for each in messages for key in ("content", "tool_calls"))
    if (entries := sum(len(each) for each in lists if isinstance(each, list | tuple))) > MOST_ENTRIES:
        raise InputError(f"the conversation has {entries} parts and tool calls, and the limit is {MOST_ENTRIES}")
    check_depth("the conversation", messages)
    ids = (f"call{number:05}" for number in count())
    turns = [_turn(f"message {number}", message, ids) for number, message in enumerate(messages, 1)]
    ordered: list[Turn] = []
    for is_result, group in groupby(turns, lambda turn: turn["role"] == "tool"):
        run = list(group)
        ordered += _in_order(run, ordered[-1].get("tool_calls", ()) if ordered else ()) if is_result else run
    return ordered


def _turn(place: str, message: Mapping[str, Any], ids: Iterator[str]) -> Turn:
    role = message["role"]
    if role not in _ROLES and role.strip().lower() in _ROLES:  # many templates would show it as it is spelt
        raise InputError(f"the role of {place} must be spelt {role.strip().lower()!r}, not {role!r:.80}")
    if "content" not in message and role != "assistant":
        raise InputError(f'{place} has no "content"; put its text under that key')
    turn = {key: value for key, value in message.items() if value is not None and key not in REASONING}
    turn["role"] = "system" if role == "developer" else role
    turn["content"] = _content(place, turn.get("content", ""))
    if reasoning := next(filter(None, map(message.get, REASONING)), None):
        if not isinstance(reasoning, str):
            raise InputError(f"the reasoning of {place} must be a text, not {type(reasoning).__name__}")
        turn |= dict.fromkeys(REASONING, reasoning)
    if calls := turn.pop("tool_calls", None):
        if not isinstance(calls, list | tuple) or turn["role"] != "assistant":
            raise InputError(f"the tool_calls of {place} must be a list, in a message of the assistant")
        turn["tool_calls"] = [_call(place, call, ids) for call in calls]
    if not isinstance(turn.get("tool_call_id", ""), str):
        raise InputError(f"the tool_call_id of {place} must be a text")
    return turn


def _content(place: str, content: object) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise InputError(f"the content of {place} must be a text or a list of parts, not {type(content).__name__}")
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    if not all(isinstance(p, Mapping) and (p.get("type") != "text" or isinstance(p.get("text"), str)) for p in parts):
        raise InputError(f'each part of the content of {place} must be like {{"type": "text", "text": "..."}}')
    parts = [{"type": "text", "text": part["text"]} if part.get("type") == "text" else dict(part) for part in parts]
    return parts if len(parts) > 1 else flattened(parts)


def flattened(content: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    """One text, if all its parts are texts."""
    if isinstance(content, str) or any(part.get("type") != "text" for part in content):
        return content
    return "\n".join(part["text"] for part in content)


def texts_of(turns: list[Turn]) -> Iterator[str]:
    """Those that every template shows."""
    for turn in turns:
        content = turn["content"]
        yield from [content] if isinstance(content, str) else (p["text"] for p in content if p.get("type") == "text")


def _call(place: str, call: object, ids: Iterator[str]) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"each tool call of {place} needs a function with a name")
    arguments = function.get("arguments") or "{}"
    if not isinstance(arguments, str | Mapping) or not isinstance(call.get("id") or "", str):
        raise InputError(f"each tool call of {place} must have a text as its id, and JSON or a dictionary as arguments")
    arguments = arguments if isinstance(arguments, str) else as_json(f"a tool call of {place}", arguments)
    function = {"name": function["name"], "arguments": arguments}
    return {"id": call.get("id") or next(ids), "type": "function", "function": function}


def _in_order(results: list[Turn], calls: Sequence[Mapping[str, Any]]) -> list[Turn]:
    """Most templates show no ids, so that only its place says which call a result answers."""
    places = {call["id"]: place for place, call in enumerate(calls)}
    answered = {result.get("tool_call_id") for result in results}
    unanswered = (call["id"] for call in calls if call["id"] not in answered)
    for result in results:
        if not result.get("tool_call_id") and (free := next(unanswered, None)):
            result["tool_call_id"] = free
    return sorted(results, key=lambda result: places.get(result.get("tool_call_id"), len(calls)))


def with_parsed_arguments(turns: list[Turn]) -> list[Turn]:
    """What is not a JSON object, as a call that was cut off is not, becomes the one value of an object."""

    def parsed(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        try:
            arguments = json.loads(function["arguments"])
        except (ValueError, RecursionError):
            arguments = None
        check_depth("a tool call", arguments)
        arguments = arguments if isinstance(arguments, dict) else {"arguments": function["arguments"]}
        return {**call, "function": {**function, "arguments": arguments}}

    return [{**t, "tool_calls": list(map(parsed, t["tool_calls"]))} if "tool_calls" in t else t for t in turns]


def with_short_ids(turns: list[Turn]) -> list[Turn]:
    """Nine letters and digits, as Mistral's templates demand."""
    numbers: dict[str, int] = {}

    def short(given: str) -> str:
        number = numbers.setdefault(given, len(numbers))
        return given if len(given) == 9 and given.isalnum() else f"id{number:07}"

    def changed(turn: Turn) -> Turn:
        if "tool_calls" in turn:
            return {**turn, "tool_calls": [{**call, "id": short(call["id"])} for call in turn["tool_calls"]]}
        return {**turn, "tool_call_id": short(turn["tool_call_id"])} if "tool_call_id" in turn else turn

    return list(map(changed, turns))


def with_text_apart(turns: list[Turn]) -> list[Turn]:
    """What the assistant says before it calls a tool becomes a message of its own."""
    parted = []
    for turn in turns:
        if "tool_calls" in turn and turn["content"]:
            parted += [{"role": "assistant", "content": turn["content"]}, {**turn, "content": ""}]
        else:
            parted.append(turn)
    return parted


def with_single_calls(turns: list[Turn]) -> list[Turn]:
    """Each call becomes a message of its own, followed by its result."""
    parted: list[Turn] = []
    waiting: list[Turn] = []  # the last first
    for turn in turns:
        if turn["role"] != "tool":
            parted += reversed(waiting)
            waiting = []
        elif parted and parted[-1]["role"] == "tool" and waiting:
            parted.append(waiting.pop())
        if calls := turn.get("tool_calls"):
            turn = {**turn, "tool_calls": calls[:1]}
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[:0:-1]]
        parted.append(turn)
    return parted + waiting[::-1]


def with_calls_as_text(turns: list[Turn], form: Format) -> list[Turn]:
    """For a template that has no place for calls and results. Arguments must have been parsed."""
    written = []
    for turn in turns:
        if calls := turn.get("tool_calls"):
            text = form.write([(call["function"]["name"], call["function"]["arguments"]) for call in calls])
            turn = {key: value for key, value in turn.items() if key != "tool_calls"}
            turn["content"] = _joined([turn["content"], text], "\n")
        elif turn["role"] == "tool":
            turn = {"role": "user", "content": _joined(["<tool_response>", turn["content"], "</tool_response>"], "\n")}
        written.append(turn)
    return written


def first_spoken(turns: list[Turn]) -> int:
    """The place of the first message that is not the system's."""
    return next((number for number, turn in enumerate(turns) if turn["role"] != "system"), len(turns))


def openings(turns: list[Turn]) -> Iterator[list[Turn]]:
    """As they are, and then with an empty message of the user's, if another speaks first or nobody does."""
    yield turns
    if (place := first_spoken(turns)) == len(turns) or turns[place]["role"] != "user":
        yield [*turns[:place], {"role": "user", "content": ""}, *turns[place:]]


def with_system_as_user(turns: list[Turn], *, start: int) -> list[Turn]:
    return [{**t, "role": "user"} if t["role"] == "system" and n >= start else t for n, t in enumerate(turns)]


def has_neighbours(turns: list[Turn]) -> bool:
    return any(one["role"] == other["role"] != "tool" for one, other in pairwise(turns))


def merged(turns: list[Turn]) -> list[Turn]:
    """Neighbours of one role become one message, but for calls and results."""
    runs = groupby(turns, lambda turn: object() if turn["role"] == "tool" or "tool_calls" in turn else turn["role"])
    return [merge(list(run)) for _, run in runs]


def merge(run: list[Turn]) -> Turn:
    return {**run[-1], "content": _joined([turn["content"] for turn in run], "\n\n")} if len(run) > 1 else run[0]


def _joined(contents: list[Any], gap: str) -> str | list[dict[str, Any]]:
    contents = [flattened(content) for content in contents if content]
    if all(isinstance(content, str) for content in contents):
        return gap.join(contents)
    return [part for each in contents for part in ([{"type": "text", "text": each}] if isinstance(each, str) else each)]
