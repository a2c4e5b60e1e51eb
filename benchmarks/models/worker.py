"""A Trial in a process of its own, so that all compile at once and a crash costs only one."""

import contextlib
import multiprocessing
import traceback
from multiprocessing.connection import Connection
from typing import Any

from ..runner import describe
from .trial import Trial


class Failure(Exception):
    pass


def serve(parent: Connection, *arguments: Any) -> None:
    trial = Trial(*arguments)
    while True:
        method, *values = parent.recv()
        try:
            parent.send(getattr(trial, method)(*values))
        except Exception as error:
            traceback.print_exc()
            parent.send(Failure(describe(error)))


class Worker:
    def __init__(self, *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, *arguments))
        self.process.start()
        theirs.close()  # So that its death ends our wait.

    def ask(self, method: str, *values: Any) -> None:
        """Starts a method of the Trial. Answers come in the order of asking."""
        with contextlib.suppress(OSError):  # answer() reports it.
            self.pipe.send((method, *values))

    def answer(self, patience: float) -> Any:
        try:
            if not self.pipe.poll(max(patience, 0)):
                self.stop()
                raise Failure("it ran out of time")
            result = self.pipe.recv()
        except (EOFError, OSError):
            raise Failure("the process died") from None
        if isinstance(result, Failure):
            raise result
        return result

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
