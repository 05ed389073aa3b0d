"""The routes that count or list tokens, and run nothing."""

from typing import Any

from tailbite.server.chat import Chat
from tailbite.server.exchange import Served
from tailbite.server.fields import Fields
from tailbite.server.messages import Messages


def count(body: Fields, served: Served) -> dict[str, Any]:
    return {"input_tokens": len(Messages(body, served).tokenize())}


def tokenize(body: Fields, served: Served) -> dict[str, Any]:
    """Of a chat's messages or a plain prompt, as the model would be given them."""
    if "messages" in body:
        tokens = Chat(body, served).tokenize()
    else:
        text = body.need("prompt", str)
        tokens = served.engine.tokenize(text) if text else []
        if body.get("add_special_tokens", bool) is False and tokens:
            tokens = served.engine.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    return {"tokens": tokens, "count": len(tokens), "max_model_len": served.engine.context_length}


def detokenize(body: Fields, served: Served) -> dict[str, Any]:
    body.need("tokens", list)
    tokens, known = body.items("tokens", int), len(served.engine.tokenizer)
    if tokens and not 0 <= min(tokens) <= max(tokens) < known:
        raise body.refusal("tokens", f"must be ids from 0 to {known - 1}")
    return {"prompt": served.decode(tokens)}
