"""A small chat template in the manner of each family, with a tokenizer, and an answer as its models write one."""

# ruff: noqa: RUF001

import re
from functools import cache
from typing import NamedTuple

from tiny_models import tiny_tokenizer

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}, "units": {"type": "array"}},
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "get-weather", "description": "Forecasts.", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now"}},
]
CALLS = [("get-weather", {"city": "007", "days": 2, "units": ["°C", None]}), ("now", {})]
_JSON = '{"city": "007", "days": 2, "units": ["°C", null]}'


class Family(NamedTuple):
    call: str  # in Jinja, of the function f
    calls: str  # CALLS, as far as a model makes them at once
    thinking: tuple[str, str] = ("<think>", "</think>")
    count: int = 2
    opens: bool = False  # the prompt opens the reasoning
    rule: str = ""  # in Jinja, what it demands of the message m

    def answer(self, reasoning, rest):
        return ("" if self.opens else self.thinking[0]) + reasoning + self.thinking[1] + rest


def _each(argument):
    return "{% for k, v in f.arguments.items() %}" + argument + "{% endfor %}"


_VALUE = "{{ v if v is string else v | tojson }}"
_ONE_CALL = "{% if m.tool_calls and m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}"
_SHORT_ID = "{% if m.role == 'tool' and m.tool_call_id | length != 9 %}{{ raise_exception('id') }}{% endif %}"
_FIRST = "{% if m.role == 'system' and not loop.first %}{{ raise_exception('system first') }}{% endif %}"

FAMILIES = {
    "qwen3": Family(
        '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>',
        f'<tool_call>\n{{"name": "get-weather", "arguments": {_JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    ),
    "qwen3.5": Family(
        "<tool_call>\n<function={{ f.name }}>\n"
        + _each("<parameter={{ k }}>\n" + _VALUE + "\n</parameter>\n")
        + "</function>\n</tool_call>",
        "<tool_call>\n<function=get-weather>\n<parameter=city>\n007\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
        '<parameter=units>\n["°C", null]\n</parameter>\n</function>\n</tool_call>\n'
        "<tool_call>\n<function=now>\n</function>\n</tool_call>",
        opens=True,
        rule=_FIRST,
    ),
    "glm4.5": Family(
        "<tool_call>{{ f.name }}\n"
        + _each("<arg_key>{{ k }}</arg_key>\n<arg_value>" + _VALUE + "</arg_value>\n")
        + "</tool_call>",
        "<tool_call>get-weather\n<arg_key>city</arg_key>\n<arg_value>007</arg_value>\n<arg_key>days</arg_key>\n"
        '<arg_value>2</arg_value>\n<arg_key>units</arg_key>\n<arg_value>["°C", null]</arg_value>\n</tool_call>\n'
        "<tool_call>now\n</tool_call>",
        ("\n<think>", "</think>"),
    ),
    "glm4.7": Family(
        "<tool_call>{{ f.name }}"
        + _each("<arg_key>{{ k }}</arg_key><arg_value>" + _VALUE + "</arg_value>")
        + "</tool_call>",
        "<tool_call>get-weather<arg_key>city</arg_key><arg_value>007</arg_value><arg_key>days</arg_key><arg_value>2"
        '</arg_value><arg_key>units</arg_key><arg_value>["°C", null]</arg_value></tool_call><tool_call>now</tool_call>',
        opens=True,
    ),
    "gemma4": Family(
        "<|tool_call>call:{{ f.name }}{{ '{' }}" + _each('{{ k }}:<|"|>{{ v }}<|"|>') + "}<tool_call|>",
        '<|tool_call>call:get-weather{city:<|"|>007<|"|>,days:2,units:[<|"|>°C<|"|>,null]}<tool_call|>'
        "<|tool_call>call:now{}<tool_call|>",
        ("<|channel>thought\n", "<channel|>"),
    ),
    "gpt-oss": Family(
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>",
        f"<|channel|>commentary to=functions.get-weather <|constrain|>json<|message|>{_JSON}",
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        count=1,
        rule=_ONE_CALL,
    ),
    "mistral": Family(
        "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
        f"[TOOL_CALLS]get-weather[ARGS]{_JSON}[TOOL_CALLS]now[ARGS]{{}}",
        ("[THINK]", "[/THINK]"),
    ),
    "mistral-nemo": Family(
        "[TOOL_CALLS][{{ f | tojson }}]",
        f'[TOOL_CALLS][{{"name": "get-weather", "arguments": {_JSON}}}, {{"name": "now", "arguments": {{}}}}]',
        ("[THINK]", "[/THINK]"),
        rule=_SHORT_ID,
    ),
    "llama3": Family(
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
        f'{{"name": "get-weather", "parameters": {_JSON}}}',
        count=1,
        rule=_ONE_CALL,
    ),
    "deepseek-r1": Family(
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n"
        "```json\n{{ f.arguments + '' }}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get-weather\n```json\n{_JSON}\n```"
        "<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```<｜tool▁call▁end｜>"
        "<｜tool▁calls▁end｜>",
        opens=True,
    ),
    "deepseek-v3.1": Family(
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>{{ f.arguments + '' }}"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get-weather<｜tool▁sep｜>{_JSON}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    "deepseek-v4": Family(
        '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="{{ f.name }}">\n'
        + _each('<｜DSML｜parameter name="{{ k }}" string="true">{{ v }}</｜DSML｜parameter>\n')
        + "</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
        '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="get-weather">\n'
        '<｜DSML｜parameter name="city" string="true">007</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="units" string="false">["°C", null]</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        '<｜DSML｜invoke name="now">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>',
        opens=True,
    ),
}  # fmt: skip


def template_of(family):
    opening, closing = family.thinking
    return (
        "<s>{{ note }}{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"
        f"{{% for m in messages %}}{family.rule}<|turn|>{{{{ m.role }}}} {{{{ m.name }}}}:"
        f"{{% if m.reasoning_content %}}{opening}{{{{ m.reasoning_content }}}}{closing}{{% endif %}}"
        "{{ m.content + '' }}"
        f"{{% for c in m.tool_calls or [] %}}{{% set f = c.function %}}{family.call}{{% endfor %}}</s>{{% endfor %}}"
        "{% if add_generation_prompt %}<|turn|>assistant :"
        f"{{% if enable_thinking is false %}}{opening}{closing}{{% else %}}{opening * family.opens}{{% endif %}}"
        "{% endif %}"
    )


@cache
def tokenizer_of(name):
    """As in the published ones, the marks in plain angle brackets are added tokens, but not special."""
    family, tokenizer = FAMILIES[name], tiny_tokenizer()
    tokenizer.chat_template = template_of(family)
    text = tokenizer.chat_template + family.calls
    special = re.findall(r'<\|[\w"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]{4,}\]', text)
    tokenizer.add_tokens(sorted(set(special)), special_tokens=True)
    tokenizer.add_tokens(sorted(set(re.findall(r"</?(?:think|tool_call|arg_key|arg_value)>|｜DSML｜", text))))
    return tokenizer


def says(role, content, **more):
    return {"role": role, "content": content, **more}
