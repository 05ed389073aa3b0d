"""The options of a request that shape its conversation, and their checks."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tailbite.engine.chat.formats import NAME
from tailbite.engine.sampling import switch
from tailbite.errors import InputError, blaming

MOST_TOOLS = 1024
LONGEST_JSON = 1 << 22  # characters, of all tools together and of the template's options
DEEPEST = 64  # objects and arrays within each other
EFFORTS = "minimal", "low", "medium", "high", "xhigh", "max"

# The parameters of transformers' rendering, and the names that it gives a template.
_RESERVED = {
    "self", "conversation", "conversations", "messages", "tools", "documents", "chat_template", "add_generation_prompt",
    "continue_final_message", "tokenize", "sanitize_control_tokens", "padding", "truncation", "max_length",
    "return_tensors", "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs", "kwargs", "raise_exception",
    "strftime_now", "range", "dict", "namespace", "lipsum", "cycler", "joiner",
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    template_options: Mapping[str, Any] | None = None
    continue_final_message: bool = False

    def __post_init__(self) -> None:
        switch("parallel_tool_calls", self.parallel_tool_calls)
        switch("continue_final_message", self.continue_final_message)
        for name, part in ("tools", "functions"), ("tool_choice", "callable"), ("template_options", "variables"):
            with blaming(name):
                getattr(self, part)

    @cached_property
    def functions(self) -> dict[str, dict[str, Any]]:
        """Each tool's function, by its name."""
        if not isinstance(self.tools, list | tuple):
            raise InputError(f"tools must be a list, not {type(self.tools).__name__}")
        if len(self.tools) > MOST_TOOLS:
            raise InputError(f"tools has {len(self.tools)} entries, and the limit is {MOST_TOOLS}")
        functions: dict[str, dict[str, Any]] = {}
        for number, tool in enumerate(_plain("tools", self.tools)):
            function = _function(f"tools[{number}]", tool)
            if functions.setdefault(function["name"], function) is not function:
                raise InputError(f"tools has two of the name {function['name']!r}; rename one")
        return functions

    @cached_property
    def callable(self) -> dict[str, dict[str, Any]]:
        """The functions that the answer may call."""
        choice, functions = self.tool_choice, self.functions
        if isinstance(choice, Mapping):
            name = _function("tool_choice", choice)["name"]
            if name not in functions:
                raise InputError(f"tool_choice names {name!r}, which is not among the tools; add it")
            return {name: functions[name]}
        if not isinstance(choice, str) or choice not in ("auto", "none", "required"):
            raise InputError(f'tool_choice must be "auto", "none", "required" or a function, not {choice!r:.80}')
        if choice == "required" and not functions:
            raise InputError('tool_choice is "required", but there are no tools; give some')
        return {} if choice == "none" else functions

    @property
    def is_forced(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def is_single(self) -> bool:
        return isinstance(self.tool_choice, Mapping) or not self.parallel_tool_calls

    @cached_property
    def variables(self) -> dict[str, Any]:
        """What the template is given beside the messages and tools."""
        given = {} if self.template_options is None else self.template_options
        if not isinstance(given, Mapping):
            raise InputError(f"template_options must be a dictionary, not {type(given).__name__}")
        variables = {name: value for name, value in _plain("template_options", given).items() if value is not None}
        for name in variables:
            if name in _RESERVED or name.endswith(("_token", "_tokens")) or not name.isidentifier():
                raise InputError(f"template_options cannot set {name!r:.80}; leave it out")
        if "enable_thinking" in variables:  # DeepSeek's templates have another name for it
            if not isinstance(thinks := variables["enable_thinking"], bool):
                raise InputError(f"template_options must have True or False as enable_thinking, not {thinks!r:.80}")
            variables.setdefault("thinking", thinks)
        return variables


def _function(place: str, tool: object) -> dict[str, Any]:
    if isinstance(tool, Mapping) and tool.get("type") not in (None, "function"):
        raise InputError(f'{place} has the type {tool["type"]!r:.80}; give a tool of the type "function"')
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name, str) or not NAME.fullmatch(name):
        raise InputError(f"{place} needs a function with a name of 1 to 128 letters, digits and _ . : / -")
    for key, kind, wanted in ("description", str, "a text"), ("parameters", Mapping, "a JSON schema of an object"):
        if function.get(key) is not None and not isinstance(function[key], kind):
            raise InputError(f"{place} must have {wanted} as its {key}, not {function[key]!r:.80}")
    return {key: value for key, value in function.items() if value is not None and key != "type"}


def check_depth(name: str, value: object) -> None:
    level = [value]
    for _ in range(DEEPEST + 1):
        containers = {id(each): each for each in level if isinstance(each, Mapping | list | tuple)}.values()
        if not containers:
            return
        level = [inner for each in containers for inner in (each.values() if isinstance(each, Mapping) else each)]
    raise InputError(f"{name} is nested more than {DEEPEST} deep; flatten it")


def as_json(name: str, value: object) -> str:
    def mapping(each: object) -> dict[Any, Any]:
        if not isinstance(each, Mapping):
            raise TypeError(f"it holds a {type(each).__name__}")
        return dict(each)

    check_depth(name, value)
    try:
        return json.dumps(value, ensure_ascii=False, default=mapping)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be made of JSON's types, but {error}") from None


def _plain(name: str, value: object) -> Any:
    """A copy of dictionaries, lists and the like."""
    if len(text := as_json(name, value)) > LONGEST_JSON:
        raise InputError(f"{name} has {len(text)} characters as JSON, and the limit is {LONGEST_JSON}")
    return json.loads(text)
