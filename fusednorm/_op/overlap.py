"""Tells from addresses and strides whether tensors share memory.

An exact answer for any strides is expensive, so the tests here err on one side only: they may
report an overlap where there is none, and never miss one. They are exact for the usual cases, which
are separate buffers and slices of one buffer. All distances are in bytes.
"""

from torch import Tensor

_ADDRESS_SPACE = 2**64


def span(tensor: Tensor) -> int:
    """Returns the distance from the start of the tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return _span_modulo(tensor, _ADDRESS_SPACE)


def is_same_memory(a: Tensor, b: Tensor) -> bool:
    """Whether the tensors have the same elements at the same addresses."""
    return (
        a.data_ptr() == b.data_ptr()
        and a.element_size() == b.element_size()
        and _dimensions(a) == _dimensions(b)
    )


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two of its elements may have one address, as after `expand`."""
    inner_span = tensor.element_size()
    for stride, size in sorted(_dimensions(tensor)):
        if stride < inner_span:
            return True
        inner_span += stride * (size - 1)
    return False


def may_overlap(a: Tensor, b: Tensor) -> bool:
    """Whether the tensors may share a byte.

    Slices of one buffer, such as queries and keys, interleave, so their spans overlap. But if every
    address is taken modulo the buffer's row stride, each slice falls in a range of its own. So this
    tries each stride as such a period, and the whole address space for separate buffers.
    """
    distance = b.data_ptr() - a.data_ptr()
    strides = {stride for stride, _ in _dimensions(a) + _dimensions(b) if stride}
    for period in (_ADDRESS_SPACE, *strides):
        a_to_b, b_to_a = distance % period, -distance % period
        if a_to_b >= _span_modulo(a, period) and b_to_a >= _span_modulo(b, period):
            return False
    return True


def _span_modulo(tensor: Tensor, period: int) -> int:
    """Returns the span without the dimensions whose stride is a multiple of `period`."""
    reaches = (stride * (size - 1) for stride, size in _dimensions(tensor) if stride % period)
    return tensor.element_size() + sum(reaches)


def _dimensions(tensor: Tensor) -> list[tuple[int, int]]:
    """Returns (stride in bytes, size) for each dimension that has more than one element."""
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return [(stride * tensor.element_size(), size) for stride, size in pairs if size > 1]
