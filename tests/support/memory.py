"""What PyTorch itself does during a call, watched without changing how the call is routed."""

import contextlib
import dataclasses

import torch

# Operators that allocate or relabel memory, and move none.
_FREE = {
    f"aten::{name}"
    for name in (
        "_reshape_alias", "_unsafe_view", "alias", "as_strided", "broadcast_tensors",
        "broadcast_to", "contiguous", "detach", "empty", "empty_like", "empty_permuted",
        "empty_strided", "expand", "flatten", "movedim", "narrow", "new_empty", "permute",
        "promote_types", "reshape", "result_type", "select", "slice", "squeeze", "to", "transpose",
        "unflatten", "unsqueeze", "view", "view_as",
    )
}  # fmt: skip


@dataclasses.dataclass
class Activity:
    work: list = dataclasses.field(default_factory=list)  # PyTorch operators that touched data
    allocated: int = 0  # bytes, whether or not they were freed again


@contextlib.contextmanager
def pytorch_activity(device):
    """Yields an Activity, filled in after the block. A dispatch mode would bypass the fast path."""
    activity = Activity()
    before = _requested_cuda_bytes() if device == "cuda" else 0
    with torch.autograd.profiler.profile(use_kineto=True, profile_memory=device == "cpu") as record:
        yield activity
    events = record.kineto_results.events()
    activity.work = sorted({e.name() for e in events if e.name().startswith("aten::")} - _FREE)
    if device == "cuda":
        activity.allocated = _requested_cuda_bytes() - before
    else:
        activity.allocated = sum(max(e.nbytes(), 0) for e in events if e.name() == "[memory]")


def _requested_cuda_bytes():
    return torch.cuda.memory_stats()["requested_bytes.all.allocated"]


def bytes_beyond(tensors, known):
    """The size of the storages behind `tensors` that are behind none of `known`."""
    sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
    known = {t.untyped_storage().data_ptr() for t in known}
    return sum(size for pointer, size in sizes.items() if pointer not in known)
