"""Hands a rewritten bundle to Inductor.

Dynamo never sees the user's code. It is given one opaque function of tensors and sizes, and only
does what it is good at: it learns which sizes vary, and finds the graph that serves a set of them.
It is asked once for each plan. After that the graph is called directly, which takes less host time
and lets a checkpoint's recomputation run the very graph that its forward pass ran.
"""

import itertools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch import internals
from .capture import ambient
from .report import summary

_lock = threading.RLock()  # Else one thread would restore the settings that another had set.
_numbers = itertools.count()


class _Found(BaseException):
    """Leaves Dynamo's frame with the graph that it chose, before that runs."""

    def __init__(self, graph: Callable, inputs: tuple) -> None:
        self.graph, self.inputs = graph, inputs


class Compiler:
    """Compiles one program, at each size that it is asked for."""

    def __init__(self, function: Callable, outputs: list[int], keeps_layouts: bool) -> None:
        self._function, self._outputs, self._keeps_layouts = function, outputs, keeps_layouts
        self._problem: str | None = None
        self._count_graphs = 0
        self._frame: Any = None

    def compile(self, leaves: list[Tensor], numbers: list, sizes: list) -> tuple[Any, str | None]:
        """Returns (a compiled function like the program's own, None), or (None, the reason)."""
        if leaves[0].is_cuda and torch.cuda.is_current_stream_capturing():
            return None, "Inductor cannot compile inside a CUDA graph; run this size once before"
        arguments = (list(leaves), list(numbers), list(sizes))
        validates = torch.distributions.Distribution._validate_args
        with _lock, ambient.unwatched(), internals.without_function_modes():
            try:
                self._ask_dynamo(arguments)
            except _Found as found:
                return self._direct(found.graph, found.inputs, leaves), None
            except Exception as error:
                cause = getattr(error, "inner_exception", error)
                problem = f"Inductor did not compile it: {summary(cause)}"
                self._problem = problem if internals.compiles_freely() else None
                return None, problem
            finally:  # Dynamo switches that off for the whole process.
                torch.distributions.Distribution.set_default_validate_args(validates)
        return None, self._problem or "torch.compile is switched off, or at its recompile limit"

    def _ask_dynamo(self, arguments: tuple) -> None:
        """Raises `_Found`, unless Dynamo has no graph and may not make one."""
        if self._frame is None:
            self._frame = self._make_frame()
        config = torch._dynamo.config
        with config.patch(internals.DYNAMO_SETTINGS), internals.without_logging():
            torch._dynamo.run(self._frame)(*arguments)
            if self._problem is None and self._count_graphs < config.recompile_limit:
                torch.compile(self._frame, backend=self._backend, fullgraph=True)(*arguments)

    def _make_frame(self) -> Callable:
        function, outputs = self._function, self._outputs

        def steps(leaves: list, numbers: list, sizes: list) -> tuple[Tensor, ...]:
            results: dict[int, Tensor] = {}
            function(results.setdefault, list(leaves), numbers, sizes)
            return tuple(results[position] for position in outputs)

        def frame(leaves: list, numbers: list, sizes: list) -> Any:
            return steps(leaves, numbers, sizes) if torch.compiler.is_dynamo_compiling() else None

        torch.compiler.allow_in_graph(steps)
        # Dynamo attaches its graphs, and its memory of which sizes vary, to a code object's name.
        frame.__code__ = frame.__code__.replace(co_name=f"fused_{next(_numbers)}")
        return frame

    def _backend(self, module: torch.fx.GraphModule, examples: list) -> Callable:
        # Inductor's own choice of layouts would undo the program's in 3-D convolutions.
        settings = {"layout_optimization": False} if self._keeps_layouts else None
        [output] = module.graph.find_nodes(op="output")
        output.args = (tuple(sorted(output.args[0], key=lambda item: item.args[1])),)
        module.recompile()
        inductor: Any = torch._dynamo.lookup_backend("inductor")
        graph = inductor(module, examples, config_patches=settings)
        self._count_graphs += 1

        def leave(*inputs: Any) -> None:
            raise _Found(graph, inputs)

        return leave

    def _direct(self, graph: Callable, inputs: tuple, leaves: list[Tensor]) -> Callable:
        slots = {id(leaf): slot for slot, leaf in enumerate(leaves)}
        # What is no leaf is a size, and the same in every call of this plan.
        sources = [
            (slots[id(each)], None) if id(each) in slots else (None, each) for each in inputs
        ]
        outputs = self._outputs

        def run(keep: Callable, leaves: list[Tensor], numbers: list, sizes: list) -> None:
            results = graph(*[size if slot is None else leaves[slot] for slot, size in sources])
            for position, result in zip(outputs, results, strict=True):
                keep(position, result)

        return run
