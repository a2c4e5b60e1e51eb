"""Evidence that our kernels ran, and not the PyTorch fallback, and which ones they were.

This is the only file that knows how a kernel's name is spelt. A test that must know that a certain
path ran asks a `Kernel`.
"""

import contextlib
import dataclasses
import re

import torch

from fusednorm._build import extension as build
from tests.support import oracle
from tests.support.memory import pytorch_activity

_FORMATS = {"fp16": torch.float16, "bf16": torch.bfloat16, "mixed": torch.float32}


def _has_word(word):
    return property(lambda kernel: word in kernel.words)


def _family_has(word):
    return property(lambda kernel: word in kernel.family.split("_"))


@dataclasses.dataclass(frozen=True)
class Kernel:
    """What a name such as `row_backward<bf16,add,unaligned,2>` says.

    test_coverage.py checks that each predicate holds for some compiled kernel, so a word that is
    renamed in csrc/ cannot leave its predicate false for ever.
    """

    name: str
    family: str = dataclasses.field(repr=False)
    # float32 stands for the mixed format. Some small kernels have none.
    format: torch.dtype | None = dataclasses.field(repr=False)
    words: frozenset = dataclasses.field(repr=False)  # Its stages, and how it reaches memory.
    vectors: int | None = dataclasses.field(repr=False)  # For each thread, if that is compiled in.

    @classmethod
    def parse(cls, text):
        """Reads the name at the start of `text`, which may be a line of `fusednorm.explain`."""
        name, family, inside = re.match(r"((\w+)(?:<(.*?)>)?)", text).groups("")
        words = inside.split(",") if inside else []
        kernel_format = _FORMATS[words.pop(0)] if words and words[0] in _FORMATS else None
        vectors = int(words.pop()) if kernel_format and words and words[-1].isdigit() else None
        return cls(name, family, kernel_format, frozenset(words), vectors)

    is_forward = _family_has("forward")
    is_backward = _family_has("backward")
    is_column = _family_has("column")
    is_group = _family_has("group")
    is_finalizer = _family_has("finalize")
    is_epilogue = _family_has("epilogue")
    sums_widely = _family_has("sum")
    is_copy = _family_has("transpose")

    adds = _has_word("add")
    rotates = _has_word("rotate")
    quantises = _has_word("quantise")
    has_no_norm = _has_word("no_norm")

    is_unaligned = _has_word("unaligned")
    is_streaming = _has_word("streaming")
    is_segmented = _has_word("segmented")
    is_short = _has_word("short")
    holds_slab = _has_word("slab")
    is_channels_last = _has_word("channels_last")
    reads_transposed = _has_word("transposed")
    copies_in_pieces = _has_word("pieces")


def kernels(names):
    return [Kernel.parse(name) for name in names]


def compiled_kernels(extension):
    return kernels(extension.kernel_names())


@contextlib.contextmanager
def recorded_launches():
    """Yields a list which, after the block, names the kernels launched inside it."""
    extension = build.loaded
    assert extension is not None, "no extension is loaded: the test needs the `device` fixture"
    extension.take_launches()
    names = []
    try:
        yield names
    finally:
        names.extend(extension.take_launches())


@contextlib.contextmanager
def kernels_must_run():
    """Like `recorded_launches`, and fails if the block launches none of our kernels."""
    with recorded_launches() as names:
        yield names
    assert names, "no fusednorm kernel was launched: the call fell back to PyTorch"


def copies(call, upstream):
    """PyTorch's operators and our transposing kernels that forward and backward run."""
    call = call.requiring_grad()
    with kernels_must_run() as names, pytorch_activity(call.x.device.type) as activity:
        oracle.gradients(call(), upstream, call.tensors)
    return activity.work + [kernel for kernel in kernels(names) if kernel.is_copy]
