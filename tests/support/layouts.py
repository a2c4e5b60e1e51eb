"""The same values in awkward memory. Gaps hold NaN, so a stray read shows in the result."""

import torch


def laid_out(values, *, order=None, offset=0, step=1, padding=0):
    """A copy of `values` whose dimensions nest in `order`, outermost first.

    The innermost has stride `step`, and is followed by `padding` unused elements.
    """
    order = range(values.dim()) if order is None else order
    strides, span = [0] * values.dim(), step
    for depth, dim in enumerate(reversed(order)):
        strides[dim] = span
        span = span * values.shape[dim] + (padding if depth == 0 else 0)
    storage = torch.full((offset + span,), torch.nan, dtype=values.dtype, device=values.device)
    return storage.as_strided(values.shape, strides, offset).copy_(values)


def transposed(values, **layout):
    """A batch of matrices, each with its rows innermost."""
    return laid_out(values, order=(0, 2, 1), **layout)


def _leading_reversed(values):
    last = values.dim() - 1
    return laid_out(values, order=[*reversed(range(last)), last])


LAYOUTS = {
    "misaligned": lambda t: laid_out(t, offset=1),
    "odd_row_stride": lambda t: laid_out(t, padding=1),
    "chunk": lambda t: laid_out(t, offset=t.shape[-1], padding=2 * t.shape[-1]),
    "every_other": lambda t: laid_out(t, step=2),
    "leading_transposed": _leading_reversed,
    "transposed": lambda t: laid_out(t, order=range(t.dim())[::-1]),
    # These two change the values: everything repeats one row, or one element.
    "one_row": lambda t: t[(slice(1),) * (t.dim() - 1)].expand(t.shape),
    "one_element": lambda t: t[(slice(1),) * t.dim()].expand(t.shape),
}
