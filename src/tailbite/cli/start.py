"""What a command does before its work: it imports the large libraries, and takes over their messages."""

import atexit
import gc
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Any

from tailbite.cli.output import note, printable

INTERRUPTED = 130


class _Remarks(logging.Handler):
    """A library's message may quote a model's files, so it is shown as text."""

    def emit(self, record: logging.LogRecord) -> None:
        note(f"{record.name.partition('.')[0]}: {' '.join(record.getMessage().split())}")


@cache
def _import_libraries() -> None:
    """Nothing is lost yet by Ctrl-C, and an import that it interrupts may fail in any way, or swallow it."""
    in_main = threading.current_thread() is threading.main_thread()
    usual = signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED)) if in_main else None
    gc.disable()  # The libraries' objects are there to stay, and each full collection would visit them all.
    try:
        import_module("tailbite.checkpoint.loading")
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or Triton prints each of its types as a leak
        gc.enable()
        if in_main:
            signal.signal(signal.SIGINT, usual)
    warnings.formatwarning = lambda *parts, usual=warnings.formatwarning, **named: printable(usual(*parts, **named))  # type: ignore[misc]
    logging.getLogger("tailbite").addHandler(_Remarks(logging.WARNING))
    logging.getLogger("huggingface_hub").handlers = [_Remarks()]


def started(command: Callable[..., None]) -> Callable[..., None]:
    """`--help` and a wrong option never come this far, and so need no torch."""

    @wraps(command)
    def run(**options: Any) -> None:
        _import_libraries()
        from huggingface_hub import constants, utils
        from transformers.utils import logging as their_logging

        # Its errors are also raised, and those that it logs come with the whole configuration.
        their_logging.set_verbosity(logging.CRITICAL)
        their_logging.disable_progress_bar()
        if sys.stderr.isatty() and not constants.HF_HUB_DISABLE_PROGRESS_BARS:
            utils.enable_progress_bars()  # downloads keep theirs
        command(**options)

    return run
