"""Parametrising a test over pairs of values, where the full product would repeat itself.

A fault seldom needs more than two particular arguments to show. So the cases here hold each value
of every parameter beside each value of every other, and number about as many as the product of the
two longest parameters. Where three parameters together choose the code that runs, put one of them
in an ordinary `parametrize`, which multiplies these cases.
"""

import collections
import itertools

import pytest


def covering_pairs(*parameters):
    """Tuples with one value of each parameter, in which any two values meet. Nothing is random."""
    parameters = [list(values) for values in parameters]
    # A choice is (which parameter, which of its values), since values need not be hashable.
    choices = [[(i, j) for j in range(len(values))] for i, values in enumerate(parameters)]
    choices.sort(key=len, reverse=True)
    meetings, cases = collections.Counter(), []

    def repetition(choice, case):
        counts = [meetings[frozenset((choice, other))] for other in case]
        return sum(map(bool, counts)), sum(counts)

    for first, second in itertools.combinations(choices, 2):
        for pair in itertools.product(first, second):
            if meetings[frozenset(pair)]:
                continue
            case = list(pair)
            for candidates in choices:
                if candidates not in (first, second):
                    case.append(min(candidates, key=lambda choice: repetition(choice, case)))
            meetings.update(map(frozenset, itertools.combinations(case, 2)))
            cases.append(tuple(parameters[i][j] for i, j in sorted(case)))
    return cases


def in_pairs(**parameters):
    """Parametrises a test over `covering_pairs` of its arguments of these names."""
    return pytest.mark.parametrize(
        list(parameters), covering_pairs(*parameters.values()), ids=readable
    )


def readable(value):
    """A value's part of a test's id."""
    if isinstance(value, tuple):
        is_shape = all(isinstance(item, int) for item in value)
        return ("x" if is_shape else "-").join(map(readable, value))
    return str(value).removeprefix("torch.")
