"""How each family of models marks its reasoning and its calls of tools. Readers and grammars both work from these."""

# ruff: noqa: RUF001  (DeepSeek's tokens have a wide bar)

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, NamedTuple

NAME = re.compile(r"[\w.:/-]{1,128}")  # of a tool
PROBE = "tailbiteprobe"  # the tool whose call shows a template's format
GEMMA_QUOTE = '<|"|>'


class Thinking(NamedTuple):
    opening: str
    closing: str
    answering: str = ""  # what comes before the content


class Tags(NamedTuple):
    """One argument: `opening`, its key, `text` or `other` by its type, its value, `closing`."""

    opening: str
    text: str
    other: str
    closing: str


@dataclass(frozen=True, kw_only=True)
class Format:
    """Calls are `opening`, each call with `between` between them, and `ending`.

    A call is `before`, its name, `after`, its arguments, and `closing`. With an `envelope` the middle three are one
    JSON object, which has the arguments under that key.
    """

    signs: tuple[str, ...]  # what a template of this format writes for a call of PROBE
    triggers: tuple[str, ...]  # where content ends and calls may begin
    opening: str = ""
    before: str = ""
    after: str = ""
    closing: str = ""
    between: str | None = ""  # None: the model makes one call at a time
    ending: str = ""
    envelope: str | None = None
    arguments: Literal["json", "gemma"] | Tags = "json"
    stop: str | None = None  # the token by which the model waits for results

    def around(self, name: str) -> tuple[str, str]:
        """What stands before and after the arguments of a call."""
        if self.envelope:
            return f'{self.before}{{"name": "{name}", "{self.envelope}": ', "}" + self.closing
        return self.before + name + self.after, self.closing

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        written = (self._arguments(arguments).join(self.around(name)) for name, arguments in calls)
        return self.opening + ("\n" if self.between is None else self.between).join(written) + self.ending

    def _arguments(self, arguments: Mapping[str, Any]) -> str:
        if isinstance(tags := self.arguments, Tags):
            return "".join(
                tags.opening + key + (tags.text + v if isinstance(v, str) else tags.other + to_json(v)) + tags.closing
                for key, v in arguments.items()
            )
        return to_json(arguments) if self.arguments == "json" else _gemma(arguments)


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _gemma(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_gemma(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else to_json(value)


@cache
def words(syntax: str) -> tuple[str, ...]:
    """Its parts, between which a model may write more or less white space than its template does."""
    return tuple(filter(None, map(str.strip, re.split(r"\n|(?=[<\[])", syntax))))


def _dsml(block: str, gap: str = "") -> Format:
    tag = f"｜DSML｜{gap}"
    return Format(
        signs=(f"<{tag}{block}>",), triggers=(f"<{tag}{block}>",), opening=f"<{tag}{block}>\n",
        before=f'<{tag}invoke name="', after='">\n', closing=f"</{tag}invoke>\n", ending=f"</{tag}{block}>",
        arguments=Tags(f'<{tag}parameter name="', '" string="true">', '" string="false">', f"</{tag}parameter>\n"),
    )  # fmt: skip


def _glm(line: str) -> Format:
    middle = f"</arg_key>{line}<arg_value>"
    return Format(
        signs=(f"<tool_call>{PROBE}{line}<arg_key>",), triggers=("<tool_call>",), before="<tool_call>", after=line,
        closing="</tool_call>", between=line, arguments=Tags("<arg_key>", middle, middle, f"</arg_value>{line}"),
        stop="<|observation|>",
    )  # fmt: skip


# fmt: off
HERMES = Format(  # Qwen2.5 and Qwen3; and what a model is told to write if its template knows no format below
    signs=("<tool_call>", f'"name": "{PROBE}"'), triggers=("<tool_call>",), before="<tool_call>\n",
    envelope="arguments", closing="\n</tool_call>", between="\n",
)
HARMONY = Format(  # GPT-OSS, whose answer is a row of messages, each with a header
    signs=(f"to=functions.{PROBE}", "<|channel|>"), triggers=(), before="<|channel|>commentary to=functions.",
    after=" <|constrain|>json<|message|>", between=None, stop="<|call|>",
)
LLAMA = Format(  # its calls may also open the answer with no mark at all
    signs=(f'{{"name": "{PROBE}", "parameters": ',), triggers=("<|python_tag|>",), envelope="parameters", between=None,
    stop="<|eom_id|>",
)
_DEEPSEEK = Format(  # V3.1
    signs=(f"{PROBE}<｜tool▁sep｜>",), triggers=("<｜tool▁calls▁begin｜>",), opening="<｜tool▁calls▁begin｜>",
    before="<｜tool▁call▁begin｜>", after="<｜tool▁sep｜>", closing="<｜tool▁call▁end｜>",
    ending="<｜tool▁calls▁end｜>",
)
FORMATS = (
    Format(  # Qwen3-Coder and Qwen3.5, which at times leave out the first tag
        signs=("<tool_call>", f"<function={PROBE}>"), triggers=("<tool_call>", "<function="),
        before="<tool_call>\n<function=", after=">\n", closing="</function>\n</tool_call>", between="\n",
        arguments=Tags("<parameter=", ">\n", ">\n", "\n</parameter>\n"),
    ),
    _glm("\n"),  # 4.5 and 4.6
    _glm(""),
    HERMES,
    Format(  # Gemma 4
        signs=(f"<|tool_call>call:{PROBE}",), triggers=("<|tool_call>",), before="<|tool_call>call:",
        closing="<tool_call|>", arguments="gemma", stop="<|tool_response>",
    ),
    HARMONY,
    Format(signs=(f"[TOOL_CALLS]{PROBE}",), triggers=("[TOOL_CALLS]",), before="[TOOL_CALLS]", after="[ARGS]"),
    Format(  # Mistral before 2025-06
        signs=("[TOOL_CALLS]",), triggers=("[TOOL_CALLS]",), opening="[TOOL_CALLS][", envelope="arguments",
        between=", ", ending="]",
    ),
    LLAMA,
    _DEEPSEEK,
    replace(  # V3 and R1
        _DEEPSEEK, signs=("<｜tool▁sep｜>", "```json"), before="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        after="\n```json\n", closing="\n```<｜tool▁call▁end｜>", between="\n",
    ),
    _dsml("function_calls"),  # DeepSeek V3.2
    _dsml("tool_calls"),  # V4
    _dsml("calls", " "),  # V4.1
)
# fmt: on

CHANNELS = Thinking("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>")
THINKINGS = (
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>thought", "<channel|>"),
    CHANNELS,
)
