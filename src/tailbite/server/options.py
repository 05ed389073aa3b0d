"""From a request's fields to the engine's options, for all protocols."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tailbite.engine.chat.options import EFFORTS
from tailbite.server.fields import Fields

_NUMBERS = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "dry_multiplier")
_LEAST_TOP_P = 1e-9  # OpenAI takes 0 for the best token alone
_SEEDS = 2**63
_RANGES = ("repeat_last_n", "repetition_penalty_range", "repetition_range")
_FORMS = ("json_schema", "regex", "grammar")
_GUIDES = ("guided_json", "guided_regex", "guided_grammar")


def _listed(given: list[Any] | str) -> Any:
    """SillyTavern sends a list as its JSON, or with commas between the entries."""
    if isinstance(given, list):
        return given
    with suppress(ValueError, RecursionError):
        return json.loads(given)
    return list(filter(None, given.split(",")))


class Options:
    """`values` are for `Engine.streams`, and `fields` says from where in the request each came."""

    def __init__(self, defaults: Mapping[str, Any], ends: frozenset[int]) -> None:
        self.values: dict[str, Any] = {"temperature": 1.0, **defaults, "max_new_tokens": None, "fit_cache": True}
        self.fields: dict[str, str] = {}
        self._ends = ends

    def put(self, option: str, value: Any, source: Fields, key: str) -> None:
        self.values[option], self.fields[option] = value, source.name(key)

    def copy(self, option: str, source: Fields, key: str, *kinds: type) -> None:
        if key in source:
            self.put(option, source.get(key, *kinds), source, key)

    def read_length(self, body: Fields, key: str, least: int = 1) -> None:
        if key in body:
            self.put("max_new_tokens", body.count(key, least), body, key)

    def read_sampling(self, body: Fields) -> None:
        """Clients send the samplers of many servers, and those that are off in several spellings."""
        for name in _NUMBERS:
            self.copy(name, body, name, float)
        for key in "repeat_penalty", "repetition_penalty":
            self.copy("repetition_penalty", body, key, float)
        if body.get("top_p", float) == 0:
            self.values["top_p"] = _LEAST_TOP_P
        for name, key in ("top_k", "top_k"), *(("repetition_range", key) for key in _RANGES):
            if (count := body.count(key, -1)) is not None:
                self.put(name, count if count > 0 else None, body, key)
        if (seed := body.get("seed", int)) is not None:
            self.put("seed", None if seed == -1 else seed % _SEEDS, body, "seed")
        if self.values.get("dry_multiplier"):
            for name, kind in ("dry_base", float), ("dry_allowed_length", int):
                self.copy(name, body, name, kind)
            if (key := "dry_sequence_breakers") in body:
                self.put(key, _listed(body.get(key, list, str)), body, key)
        if body.content.get("logit_bias"):
            try:
                self.values["logit_bias"] = {int(token): bias for token, bias in body.get("logit_bias", dict).items()}
            except ValueError:
                raise body.refusal("logit_bias", "must have token ids as its keys") from None

    def read_ending(self, body: Fields, key: str) -> None:
        """After the form and the tools, since an answer with a grammar ends where that says."""
        stop = body.get(key, str, list)
        stop = [stop] if isinstance(stop, str) else body.items(key, str)
        least, ignoring = body.count("min_tokens", 0), body.get("ignore_eos", bool)
        ids = body.items("stop_token_ids", int)
        if self.values.keys() & _FORMS or self.values.get("tool_choice") not in (None, "auto", "none"):
            return
        if stop := list(filter(None, stop)):
            self.put("stop", stop, body, key)
        self.put("min_new_tokens", least, body, "min_tokens")
        if ignoring or ids:
            self.put("stop_tokens", [*ids, *(() if ignoring else self._ends)], body, "stop_token_ids")

    def read_format(self, source: Fields, key: str) -> None:
        """Chat completions have the schema one level deeper than the others."""
        if key not in source:
            return
        form = source.object(key)
        kind = form.one_of("type", ("text", "json_object", "json_schema"))
        if kind == "json_schema":
            holder = form.object("json_schema") if "json_schema" in form else form
            self.put("json_schema", holder.need("schema", dict, bool), holder, "schema")
        elif kind == "json_object":
            self.put("json_schema", form.get("schema", dict) or {"type": "object"}, source, key)

    def read_grammar(self, body: Fields) -> None:
        """OpenAI's field, and those of llama-server and vLLM."""
        self.read_format(body, "response_format")
        nested = body.object("structured_outputs")
        nested.forbid("choice", "give a regex")
        body.forbid("guided_choice", "give a regex")
        for source, keys in (body, _FORMS), (body, _GUIDES), (nested, ("json", "regex", "grammar")):
            for option, key in zip(_FORMS, keys, strict=True):
                if source.content.get(key):
                    self.put(option, source.content[key], source, key)

    def tell_template(self, options: Mapping[str, Any]) -> None:
        self.values["template_options"] = {**(self.values.get("template_options") or {}), **options}

    def read_effort(self, source: Fields, key: str) -> None:
        if key in source:
            effort = source.one_of(key, ("none", *EFFORTS))
            thinks = effort != "none"
            self.tell_template({"enable_thinking": thinks, **({"reasoning_effort": effort} if thinks else {})})
