"""Permutations of a tensor's dimensions."""

from collections.abc import Sequence


def inverse(order: Sequence[int]) -> list[int]:
    """The permutation that undoes `tensor.permute(order)`."""
    return [order.index(dim) for dim in range(len(order))]
