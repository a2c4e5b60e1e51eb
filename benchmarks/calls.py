"""Records every norm call of a patched model, and replays each as a share of the memory limit.

A MODEL is one of those below, or `package.module:function` for your own. That function returns
(model, step), where step() runs the model once on the GPU, and backward too if it is to count.
"""

import argparse
import functools
import pkgutil
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import fusednorm
from examples.training import DEVICE

from . import timing
from .models.built import Size
from .models.zoo import MODELS, OTHERS
from .report import markdown

BUILDERS = {name: model.build for name, model in (MODELS | OTHERS).items()}


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # From an aligned address.

    @classmethod
    def of(cls, t: Tensor) -> "Layout":
        return cls(t.dtype, tuple(t.shape), t.stride(), t.data_ptr() % 32 // t.element_size())

    def random(self, device: str) -> Tensor:
        last = sum(
            (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        )
        memory = torch.rand(self.offset + last + 1, device=device).to(self.dtype)
        return memory.as_strided(self.shape, self.strides, self.offset)

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)} strides {self.strides}"


class Recorded(NamedTuple):
    op: Any
    arguments: tuple

    def sample(self, device: str) -> list[Any]:
        return [a.random(device) if isinstance(a, Layout) else a for a in self.arguments]

    def traffic(self, device: str) -> tuple[int, int]:
        """Bytes read and written. What is broadcast counts once."""
        arguments = self.sample(device)
        read = [t for t in arguments if isinstance(t, Tensor)]
        held = sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in read)
        return held, sum(t.nbytes for t in self.op(*arguments))

    def __str__(self) -> str:
        """Its largest operands in full, and the others by name."""
        names = [argument.name for argument in self.op._schema.arguments]
        tensors = {
            n: a for n, a in zip(names, self.arguments, strict=False) if isinstance(a, Layout)
        }
        shape = next(iter(tensors.values())).shape
        return "; ".join(f"{n} {t}" if t.shape == shape else n for n, t in tensors.items())


def record(model: nn.Module, step: Callable[[], object]) -> Counter[Recorded]:
    calls: Counter[Recorded] = Counter()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if op.namespace == "fusednorm" and op.overloadpacket.__name__ != "norm_into":
                calls[
                    Recorded(op, tuple(Layout.of(a) if isinstance(a, Tensor) else a for a in args))
                ] += 1
            return op(*args, **kwargs or {})

    fusednorm.patch(model)
    with Recorder():
        step()
    return calls


def build(name: str, size: Size = Size.FULL) -> tuple[nn.Module, Callable[[], object]]:
    if name not in BUILDERS:
        return pkgutil.resolve_name(name)()
    built = BUILDERS[name](size)
    return built.model, built.step


def replay(call: Recorded) -> tuple[float, float]:
    """Its microseconds, and the limit's."""
    read, written = call.traffic("cuda")
    copies = timing.rotation_length(read)
    took = timing.replay_us(
        [functools.partial(call.op, *call.sample("cuda")) for _ in range(copies)]
    )
    return took, timing.limit_us(read, written, torch.bfloat16, copies)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.calls", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=" ".join(BUILDERS))
    parser.add_argument(
        "--least-mb", type=float, default=16, help="skip smaller calls (%(default)s)"
    )
    arguments = parser.parse_args()
    timing.start()
    print(torch.cuda.get_device_name())
    for name in arguments.models or BUILDERS:
        with torch.device(DEVICE):
            model, step = build(name)
        rows = []
        for call, count in record(model, step).items():
            if (megabytes := sum(call.traffic("cuda")) / 1e6) >= arguments.least_mb:
                took, limit = replay(call)
                figures = [f"{megabytes:.0f}", f"{took:.1f}", f"{limit / took:.0%}"]
                rows.append([call.op.overloadpacket.__name__, str(call), str(count), *figures])
        header = ["Operator", "Operands", "Calls", "MB", "µs", "Of the limit"]
        print(f"\n{name}\n\n{markdown(header, rows)}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
