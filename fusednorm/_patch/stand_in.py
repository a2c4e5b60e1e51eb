"""Calls a class's `forward` on a stand-in for the module, and watches all that it does.

The stand-in is an empty instance that answers every attribute lookup from the module's snapshot and
from the probe's own random parameters. During a call, trace.py watches the tensor operations,
lookups.py watches the globals and class attributes, and this file watches the module's attributes.
What was read becomes the guards of the patched module.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FrameType, MethodType
from typing import Any

from torch import Tensor, nn

from .._torch import tools
from .._torch.modes import Modes, under
from .guards import MISSING, Guard, attribute_guard, compile_guards
from .lookups import Lookups
from .snapshot import Snapshot, is_plain
from .trace import Refusal, Step, Trace, Unconfirmed


class StandIn:
    """Makes any number of calls of one class's `forward`, and accumulates what they read.

    `before_compiled_code` runs whenever `forward` is about to enter a torch.compile'd function.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        before_compiled_code: Callable[[], None],
        trace_class: type[Trace] = Trace,
    ) -> None:
        self.snapshot = snapshot
        self.reduces = False  # This is set once any call has taken a mean or the like.
        self.reads: dict[str, Any] = {}  # This has each attribute that `forward` read from `self`.
        self._before_compiled_code = before_compiled_code
        self._trace_class = trace_class
        self._attributes: dict[str, Any] = {}
        self._trace = Trace(inputs=(), fixed_sizes=(), grad=True)  # Each call replaces this.
        self._lookups = Lookups(snapshot.cls, refuse=lambda reason: self._trace.refuse(reason))
        self._lookups.follow(snapshot.cls.forward, "forward")

        def get_attribute(module: nn.Module, name: str) -> Any:
            return self._read(module, name)

        members = {
            "__getattribute__": get_attribute,
            "__getattr__": get_attribute,
            "__del__": lambda module: None,  # The class's own finalizer expects a real module.
        }
        self._module: nn.Module = object.__new__(tools.subclass(snapshot.cls, members))

    @property
    def reads_modes(self) -> bool:
        """Whether `forward` has asked for the training, gradient or autocast mode."""
        return self._lookups.reads_modes or "training" in self.reads

    def check_roles(self, roles: Iterable[str | None]) -> None:
        """Refuses the module if `forward` reads a parameter that the formula does not use."""
        if unused := (self.snapshot.shapes.keys() & self.reads) - set(roles):
            raise Refusal(f"its forward reads `{min(unused)}`, which is neither weight nor bias")

    def guards(self) -> Iterator[Guard]:
        """Yields the conditions under which `forward` would read the same values again."""
        yield from self._lookups.guards.values()
        for name, value in self.reads.items():
            if (name, None) in self.snapshot.parameters:
                # The parameter must still be None. Module.__getattr__ would be slow to say so.
                yield Guard("module._parameters.get({}, MISSING) is None", (name,))
                yield Guard("{} not in module.__dict__", (name,))
            elif isinstance(value, MethodType):
                # lookups.py guards the class's method, but the instance could shadow it.
                yield Guard("{} not in module.__dict__", (name,))
            elif name not in ("training", "__class__") and not isinstance(value, Tensor):
                yield attribute_guard(name, value)

    def call(
        self,
        inputs: Sequence[Tensor],
        parameters: Mapping[str, Tensor],
        fixed_sizes: Sequence[int],
        modes: Modes,
    ) -> tuple[Tensor, Trace]:
        """Calls `forward`, which may branch on no sizes of its inputs but `fixed_sizes`.

        It raises `Unconfirmed` if this one call fails, and `Refusal` if `forward` does something
        that no norm does.
        """
        snapshot = self.snapshot
        self._attributes = snapshot.attributes | dict(snapshot.parameters) | dict(parameters)
        self._attributes["training"] = modes.training
        tensors = [*inputs, *parameters.values()]
        versions = [tensor._version for tensor in tensors]
        self._trace = trace = self._trace_class(tensors, fixed_sizes, modes.grad)
        try:
            with under(modes), trace:
                sys.settrace(self._on_call)
                output = snapshot.cls.forward(self._module, *inputs)
        except Exception as error:
            summary = str(error).partition("\n")[0]
            raise trace.refusal or Unconfirmed(
                f"its forward raised {type(error).__name__} on the probe's input: {summary}"
            ) from error
        finally:
            sys.settrace(None)
            self.reduces |= trace.reduces
        if trace.refusal:
            raise trace.refusal
        lookups_are_unchanged = compile_guards(self._lookups.guards.values())
        if not lookups_are_unchanged(self._module):
            raise Refusal("its forward changes an attribute or a global")
        if versions != [tensor._version for tensor in tensors]:
            raise Refusal("its forward overwrites its input or its parameters")
        if len(inputs) > 1 and _is_pair_of_tensors(output):
            output, trace.summed = output
        if not isinstance(output, Tensor):
            raise Refusal(f"its forward returns a {type(output).__name__}, not a tensor")
        trace.steps.append(Step("return", trace.describe((output, trace.summed)), dtype=None))
        return output, trace

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Python calls this, through `sys.settrace`, on entering any function."""
        if frame.f_code.co_name == "compile_wrapper":  # torch.compile returns this function.
            self._before_compiled_code()
        return self._lookups.on_frame(frame, event, argument)

    def _read(self, module: nn.Module, name: str) -> Any:
        """Answers `self.<name>` inside `forward`."""
        # A name that does not exist is recorded too, as MISSING, because `hasattr` may be asking.
        self.reads[name] = value = self._attributes.get(name, MISSING)
        if value is MISSING:  # It may be a member of the class.
            self._lookups.note_attribute(name)
            self.reads[name] = value = object.__getattribute__(module, name)
        elif is_plain(value):
            self._lookups.follow(value, name)
        if name != "__class__" and not (is_plain(value) or isinstance(value, Tensor | MethodType)):
            self._trace.refuse(f"its forward depends on `{name}`, which is not a plain setting")
        return value


def _is_pair_of_tensors(value: Any) -> bool:
    return type(value) is tuple and len(value) == 2 and all(type(part) is Tensor for part in value)
