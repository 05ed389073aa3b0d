"""The command `serve`."""

import os
from typing import TYPE_CHECKING, Annotated

import typer

from tailbite.cli.loader import Loader
from tailbite.cli.options import Loading, Model, Samplers, Thinking, thinking_options
from tailbite.cli.output import note, size
from tailbite.errors import InputError
from tailbite.server.limits import USUAL_QUEUE

if TYPE_CHECKING:
    from tailbite.engine.api import Engine

_KEY_VARIABLE = "TAILBITE_API_KEY"

Host = Annotated[str, typer.Option(metavar="ADDRESS", help="Any but a loopback address needs a key.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")]
Key = Annotated[str | None, typer.Option(metavar="KEY", help=f"Clients must send it. Default: ${_KEY_VARIABLE}.")]
NoKey = Annotated[bool, typer.Option("--no-api-key", help="Let other machines in without a key.")]
Hosts = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Another name of this server. Repeatable.")]
Origins = Annotated[list[str] | None, typer.Option(metavar="ORIGIN", help="Web pages that may call. Repeatable.")]
Name = Annotated[str | None, typer.Option(metavar="TEXT", help="The model's name in answers. Default: MODEL.")]
MaxBatch = Annotated[
    int | None, typer.Option(min=1, max=1024, help="Answers that run together. Default: up to 512, or 16 on a CPU.")
]
MaxQueue = Annotated[int, typer.Option(min=1, help="Answers that run or wait; more are refused.")]


def serve(
    model: Model, host: Host = "127.0.0.1", port: Port = 8000, api_key: Key = None, no_api_key: NoKey = False,
    allow_host: Hosts = None, allow_origin: Origins = None, name: Name = None, max_batch: MaxBatch = None,
    max_queue: MaxQueue = USUAL_QUEUE, thinking: Thinking = None, *, samplers: Samplers, loading: Loading,
) -> None:  # fmt: skip
    """Answer OpenAI's and Anthropic's clients over HTTP."""
    from tailbite.engine.api import Engine
    from tailbite.engine.drafts.choice import drafts_for
    from tailbite.engine.sizing import fitting_size
    from tailbite.families.choice import decoder_of
    from tailbite.server.access import Access
    from tailbite.server.app import App
    from tailbite.server.exchange import Served
    from tailbite.server.listening import Server, listen, url_of

    key = os.environ.get(_KEY_VARIABLE) if api_key is None else api_key  # typer would take an empty one for none
    if no_api_key and key is not None:
        raise InputError(f"--no-api-key cannot go with --api-key or {_KEY_VARIABLE}; leave one out")
    access = Access(key, [host, *(allow_host or ())], allow_origin or ())
    defaults = samplers.options() | thinking_options(thinking)
    with listen(host, port, may_be_public=no_api_key or key is not None) as listener:
        loader = Loader(model, loading)
        loaded = loader.load()
        draft = drafts_for(loaded, decoder_of(loaded), loader.load_draft(loaded))
        tokens, batch = fitting_size(loaded, loader.cache_bits, loader.cache_tokens, max_batch, draft)
        with Engine(
            loaded, loader.tokenizer, cache_bits=loader.cache_bits, cache_tokens=tokens, max_batch=batch, draft=draft
        ) as engine:
            note(_what_fits(engine, tokens, batch))
            note("Warming up. A first run compiles kernels, which can take minutes.")
            engine.warm_up()
            served = Served(engine, name or model, defaults)
            served.rehearse()
            app = App(served, access=access, log=note, max_queue=max_queue)
            ready = f"Serving {served.name} at {url_of(listener)}/v1. Ctrl-C ends it."
            Server(app, lambda: note(ready)).run([listener])


def _what_fits(engine: "Engine", tokens: int | None, batch: int) -> str:
    longest = f"A request may have {engine.context_length} tokens."
    if not engine.is_fused:
        return f"This model is not fused, so it answers one request at a time. {longest}"
    cache = f"{tokens} tokens in {size(engine.statistics().cache_bytes)} on {engine.device}"
    return f"The cache holds {cache}, for up to {batch} answers at once. {longest}"
