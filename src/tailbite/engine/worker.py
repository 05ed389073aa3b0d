"""The thread that drives a scheduler. Others reach the scheduler only through it."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from tailbite.engine.scheduler import Scheduler
from tailbite.errors import InputError, TailbiteError

Result = TypeVar("Result")


class Worker:
    """It sleeps while it has nothing to do."""

    def __init__(self, scheduler: Scheduler, device: torch.device) -> None:
        self._scheduler, self._device = scheduler, device
        self._jobs: SimpleQueue[tuple[Callable[[Scheduler], Any], Future[Any]] | None] = SimpleQueue()
        self._closing = threading.RLock()
        self._open = True
        self._thread = threading.Thread(target=self._run, name="tailbite engine", daemon=True)
        self._thread.start()

    def call(self, job: Callable[[Scheduler], Result]) -> Future[Result]:
        """Runs the job between two steps."""
        future: Future[Result] = Future()
        with self._closing:
            if not self._open:
                raise InputError("the engine has been closed; make a new one")
            if not self._thread.is_alive():
                raise InputError("an engine cannot be used after a fork; make a new one in this process")
            self._jobs.put((job, future))
        return future

    def close(self) -> None:
        """Cancels all requests."""
        with self._closing:
            if self._open:
                self._jobs.put(None)
            self._open = False
        if threading.current_thread() is not self._thread:
            self._thread.join()

    @torch.inference_mode()
    def _run(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        while self._take_jobs():
            try:
                self._scheduler.step()
            except BaseException as error:  # whatever has gone wrong, no caller may wait for ever
                logging.getLogger("tailbite").exception("the engine has failed")
                failure = error if isinstance(error, Exception) else TailbiteError(f"the model raised {error!r}")
                self._scheduler.end_all("error", failure)
        self._scheduler.end_all("cancelled")
        del self._scheduler  # and with it the memory

    def _take_jobs(self) -> bool:
        """Returns when there is a step to run, or False at the end."""
        while not self._jobs.empty() or not self._scheduler.is_busy:
            if (task := self._jobs.get()) is None:
                return False
            job, future = task
            try:
                future.set_result(job(self._scheduler))
            except Exception as error:
                future.set_exception(error)
            del task, job, future  # a job may hold the engine, which could then never be collected
        return True
