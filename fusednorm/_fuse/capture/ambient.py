"""The thread's settings that decide what an operation does, so that it can run later under them."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from ..._torch import internals, private

CPU = torch.device("cpu")


class Settings(NamedTuple):
    grad: bool
    inference: bool
    hooks: Any  # The pack and unpack hooks for saved tensors, or None.
    dispatch_modes: int
    is_transformed: bool  # By torch.func, forward-mode differentiation or torch.jit.trace.


def current_settings() -> tuple:
    """The fields of `Settings`. A plain tuple is quicker to make, and compares equal."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        private.saved_tensor_hooks(False),
        internals.count_dispatch_modes(),
        private.are_transforms_active() or private.has_tangents() or private.is_jit_tracing(),
    )


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    if not private.is_any_autocast_enabled():
        return None
    kind = device.type
    is_on = kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def autocast_as(device: torch.device, dtype: torch.dtype | None) -> Any:
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def current_stream(device: torch.device) -> int | None:
    """Returns the current CUDA stream's handle, or None for the CPU, which has no index."""
    return None if device.index is None else internals.raw_stream(device.index)


class Ambient(NamedTuple):
    """Where and how a bundle was recorded. The extension knows the order of the fields."""

    settings: Settings
    device: torch.device
    stream: int | None
    autocast: torch.dtype | None

    def is_current(self) -> bool:
        return (
            self.settings == current_settings()
            and not self.settings.dispatch_modes
            and self.stream == current_stream(self.device)
            and self.autocast == autocast_dtype(self.device)
        )

    def with_hooks(self, hooks: Any) -> "Ambient":
        return self._replace(settings=self.settings._replace(hooks=hooks))

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Runs code under the settings that the bundle was recorded with.

        Dispatch modes stay off, because a selective checkpoint's mode counts operations in order.
        """
        with ExitStack() as stack:
            if internals.count_dispatch_modes():
                stack.enter_context(internals.without_dispatch_modes())
            if private.are_transforms_active():
                stack.enter_context(internals.without_transforms())
            if self.settings.inference != torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(self.settings.inference))
            stack.enter_context(torch.set_grad_enabled(self.settings.grad))
            stack.enter_context(_only_hooks(self.settings.hooks))
            if self.autocast != autocast_dtype(self.device):
                stack.enter_context(autocast_as(self.device, self.autocast))
            if self.stream != current_stream(self.device):
                stack.enter_context(self._on_its_stream())
            yield

    @contextmanager
    def _on_its_stream(self) -> Iterator[None]:
        """Runs code on the bundle's stream, and then makes the current stream wait for it.

        The caller may have waited for that stream already, but that was before this work was
        queued.
        """
        with torch.cuda.stream(stream := self.torch_stream()):
            yield
        torch.cuda.current_stream(self.device).wait_stream(stream)

    def torch_stream(self) -> Any:
        if not self.stream:
            return torch.cuda.default_stream(self.device)
        return torch.cuda.ExternalStream(self.stream, self.device)


@contextmanager
def _only_hooks(hooks: Any) -> Iterator[None]:
    """Makes `hooks` the active saved-tensor hooks, and puts the others back afterwards."""
    others = []
    while (top := private.saved_tensor_hooks(False)) not in (hooks, None):
        others.append(top)
        internals.pop_saved_tensor_hooks()
    if pushes := top != hooks:
        internals.push_saved_tensor_hooks(*hooks)
    try:
        yield
    finally:
        if pushes:
            internals.pop_saved_tensor_hooks()
        for each in reversed(others):
            internals.push_saved_tensor_hooks(*each)


@contextmanager
def unobserved() -> Iterator[None]:
    """For our own reasoning with stand-in tensors, which no mode or hook of the user's may see."""
    with (
        internals.without_function_modes(),
        internals.without_dispatch_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
        unwatched(),
    ):
        yield


@contextmanager
def unwatched() -> Iterator[None]:
    """Pauses the hook of watch.py, which would slow long work down."""
    hook = sys.getprofile()
    if pauses := getattr(hook, "is_fusednorm_watch", False):
        sys.setprofile(None)
    try:
        yield
    finally:
        if pauses:
            sys.setprofile(hook)
