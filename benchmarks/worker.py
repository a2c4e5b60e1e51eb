"""An object in a process of its own, which is how every benchmark outlives a crash.

A kernel that faults spoils its process's CUDA context for good, and a compiler may abort or hang.
The command therefore keeps the results, and leaves the measuring to workers that it can lose.
"""

import contextlib
import multiprocessing
import re
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any


class Failure(Exception):
    """The worker raised an error, died or ran out of time. The message says which, in one line."""


def describe(error: Exception) -> str:
    first_line = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def serve(parent: Connection, make: Callable[..., object], *arguments: Any) -> None:
    served = make(*arguments)
    while True:
        method, *values = parent.recv()
        try:
            parent.send(getattr(served, method)(*values))
        except Exception as error:
            traceback.print_exc()
            parent.send(Failure(describe(error)))


class Worker:
    """Runs the methods of `make(*arguments)` in a new process, until `stop` is called."""

    def __init__(self, make: Callable[..., object], *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, make, *arguments))
        self.process.start()
        theirs.close()  # The worker now holds the only copy, so its death ends our wait.

    def ask(self, method: str, *values: Any) -> None:
        """Starts a method. Answers come in the order of asking."""
        with contextlib.suppress(OSError):  # answer() reports it.
            self.pipe.send((method, *values))

    def answer(self, patience: float) -> Any:
        """Waits that many seconds for the next result, and raises Failure if there is none."""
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
