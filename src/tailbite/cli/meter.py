"""The progress of a long job, on standard error."""

import sys
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from tailbite.cli.output import note


class Meter:
    """A bar on a terminal; in a log, a line every tenth of a long stage. A long stage leaves a line with its time."""

    def __init__(self, *, bar: bool = True) -> None:
        self._console = Console(stderr=True)
        self._is_live = bar and sys.stderr.isatty() and self._console.is_interactive
        self._bar: Progress | None = None
        self._stage = ""
        self._started = self._shown = monotonic()
        self._first = self._tenth = 0

    def __enter__(self) -> "Meter":
        return self

    def __exit__(self, *_: object) -> None:
        self._clear()

    def show(self, stage: str, done: int, total: int) -> None:
        now, tenth = monotonic(), 10 * done // total
        if stage != self._stage:
            self._stage, self._started, self._shown, self._first, self._tenth = stage, now, now, done, 0
        if done == total:
            self._clear()
            if now - self._started >= 1:  # a refusal that follows the quick checks stays one line
                note(f"{stage}: done in {clock(now - self._started)}")
        elif done > self._first:
            left = (now - self._started) * (total - done) / (done - self._first)
            line = f"{stage}: {100 * done // total}%, {clock(left)} left"
            if self._is_live:
                self._draw(line, done / total)
            elif now - self._shown >= 2 and tenth > self._tenth:
                self._shown, self._tenth = now, tenth
                note(line)

    def _draw(self, line: str, share: float) -> None:
        if self._bar is None:
            columns = BarColumn(), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, console=self._console, transient=True, redirect_stdout=False)
            self._bar.add_task(line, total=1)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], description=line, completed=share)

    def _clear(self) -> None:
        if self._bar is not None:
            self._bar.stop()
        self._bar = None


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"
