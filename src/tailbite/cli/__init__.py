"""The `tailbite` command: arguments, progress and tables."""

import io
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from tailbite import __version__
from tailbite.cli.bench import bench
from tailbite.cli.chat import chat
from tailbite.cli.evaluate import evaluate
from tailbite.cli.generate import generate
from tailbite.cli.inspect import inspect
from tailbite.cli.options import ungrouped
from tailbite.cli.output import note_error, say
from tailbite.cli.quantize import quantize
from tailbite.cli.serve import serve
from tailbite.cli.start import INTERRUPTED, started
from tailbite.errors import TailbiteError

_USE_LESS = "use fewer tokens, fewer bits or a smaller model"

app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
_COMMANDS = {
    "quantize": quantize,
    "generate": generate,
    "chat": chat,
    "serve": serve,
    "eval": evaluate,
    "inspect": inspect,
    "bench": bench,
}
for _name, _command in _COMMANDS.items():
    app.command(_name)(started(ungrouped(_command)))  # type: ignore[arg-type]


@app.callback(invoke_without_command=True)
def _top(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Run large language models in few bits."""
    if version or context.invoked_subcommand is None:
        say(f"tailbite {__version__}" if version else context.get_help())
        raise typer.Exit


def _fail(error: Exception | str, status: int = 1) -> NoReturn:
    note_error(error)
    sys.exit(status)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Whatever the user can mend ends in one line on standard error. Any other exception is a bug, and shows as one."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model writes characters that the terminal's encoding may lack
    try:
        status = typer.main.get_command(app).main(arguments, prog_name="tailbite", standalone_mode=False)
    except (typer.Abort, KeyboardInterrupt) as error:
        if isinstance(error.__cause__, EOFError):  # typer takes any for the end of a dialogue, but we hold none
            raise error.__cause__ from None
        status = INTERRUPTED
    except typer.TyperException as error:
        _fail(f"{error.format_message()} (see --help)", 2)
    except (TailbiteError, OSError) as error:
        _fail(error)
    except (MemoryError, RuntimeError) as error:
        if type(error).__name__ == "OutOfMemoryError":  # torch's, which may not be imported
            _fail(f"out of memory ({str(error).split('. ')[0]}); {_USE_LESS}")
        if isinstance(error, RuntimeError) and "DefaultCPUAllocator" not in str(error):  # torch has no class for this
            raise
        _fail(f"out of main memory; {_USE_LESS}")
    sys.exit(status if isinstance(status, int) else 0)
