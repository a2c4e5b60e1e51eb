"""Shrinks a bundle to small sizes, in a way that keeps what each of its steps means.

A rewrite is found and checked on the miniature, and then serves every bundle with that miniature.
So the check needs no full-size tensor, and a new batch size or length needs no new check.

Each dimension is a product of *atoms*. A reshape splits atoms or lists them differently, a
permutation reorders them, and broadcasting shows two of them to be the same. None of that depends
on their sizes, which may therefore be replaced. An atom that a step cuts, joins, reduces or
normalises is *fixed*, and keeps its size. These are the only moves that a rewrite may take in. Any
other step is *opaque*, such as a slice of the tokens, or a reshape that would tear an atom apart.
"""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .._op.signature import MAX_ROWS, MAX_WIDTH_WITHOUT_NORM
from .capture.forms import Form, Layout
from .capture.operations import Kind

_SMALL_SIZES = (2, 3, 5, 7, 11, 13, 17, 19)


class _Atom:
    def __init__(self, size: int, is_fixed: bool = False) -> None:
        self.size, self.is_fixed = size, is_fixed
        self.parts: list[_Atom] | None = None  # What has replaced it.


Dim = list[_Atom]  # The outermost first. A dimension of size 1 has none.


def _atoms(*dims: Dim) -> list[_Atom]:
    """Returns the atoms that the dimensions consist of, after every split and merge so far."""
    found, waiting = [], [atom for dim in dims for atom in dim][::-1]
    while waiting:
        if (atom := waiting.pop()).parts:
            waiting += atom.parts[::-1]
        else:
            found.append(atom)
    return found


def _fresh(shape: Iterable[int]) -> list[Dim]:
    return [[_Atom(size)] if size > 1 else [] for size in shape]


def _fix(*dims: Dim) -> None:
    for atom in _atoms(*dims):
        atom.is_fixed = True


def _can_equate(first: Dim, second: Dim) -> bool:
    """Whether the two have a common refinement. (3, 4) and (4, 3) have none."""
    sizes = ([atom.size for atom in _atoms(dim)] for dim in (first, second))
    bounds = sorted({bound for each in sizes for bound in itertools.accumulate(each, operator.mul)})
    return all(larger % smaller == 0 for smaller, larger in itertools.pairwise(bounds))


def _equate(first: Dim, second: Dim) -> None:
    """Records that two lists of atoms run over the same elements in the same order."""
    while first := _atoms(first):
        second = _atoms(second)
        small, large = sorted((first[0], second[0]), key=lambda atom: atom.size)
        if large.size % small.size:
            return _fix(first, second)
        if large.size > small.size:
            sizes = small.size, large.size // small.size
            large.parts = [_Atom(size, large.is_fixed) for size in sizes]
            continue
        if small is not large:
            large.parts, small.is_fixed = [small], small.is_fixed or large.is_fixed
        first, second = first[1:], second[1:]


def _broadcast(inputs: Sequence[list[Dim]], result: list[Dim]) -> None:
    for dims in inputs:
        for dim, target in zip(dims[::-1], result[::-1], strict=False):
            if dim:
                _equate(target, dim)


def _relate(form: Form, inputs: list[list[Dim]], results: list[list[Dim]]) -> bool:
    """Equates and fixes the atoms of one step. Returns False if the step is opaque."""
    x, result = inputs[0], results[0]
    if form.kind in (Kind.POINTWISE, Kind.COPY):
        _broadcast(inputs, result)
        if form.results[0].shape[-1:] == (2,):  # Broadcasting may bring a row's pairs back.
            _fix(result[-1])
    elif form.kind is Kind.PERMUTE:
        _broadcast([[x[dim] for dim in form.permutation]], result)
    elif form.kind is Kind.RESHAPE and _can_equate(_atoms(*x), _atoms(*result)):
        _equate(_atoms(*x), _atoms(*result))
    elif form.kind is Kind.NORM:
        _broadcast([x], result)
        spec = form.norm and form.norm.spec
        _fix(*(dim for dims in inputs[1:] for dim in dims), *([x[spec.dim]] if spec else ()))
    elif form.kept_dims is not None:
        kept = form.kept_dims
        if form.name == "setitem" and len(inputs) > 1:  # The value broadcasts against a part of x.
            extra = form.assigned_rank - len(inputs[1])
            inputs = [x, [[]] * extra + inputs[1] if extra >= 0 else inputs[1][-extra:]]
        for dims in (*inputs, *results[1:]):
            _broadcast([dims[:kept]], result[:kept])
        _fix(*(dim for dims in (*inputs, *results) for dim in dims[kept:]))
    else:
        _relate_loosely(form, inputs, results)
        return False
    return True


def _relate_loosely(form: Form, inputs: list[list[Dim]], results: list[list[Dim]]) -> None:
    """Relates the sizes around an opaque step. No trial runs it, but the rules compare them."""
    x, shape = inputs[0], form.inputs[0].shape
    if form.kind is Kind.CONVOLUTION:  # Its channels.
        channels = len(x) - len(inputs[1]) + 1
        _fix(x[channels], results[0][channels], *(dim for dims in inputs[1:] for dim in dims))
    for result, layout in zip(results, form.results, strict=True):
        for dim in range(-min(len(x), len(result)), 0):
            if shape[dim] == layout.shape[dim]:
                _equate(x[dim], result[dim])


class Miniature(NamedTuple):
    shapes: dict[int, tuple]  # By source. A step that returns a tuple has a tuple of shapes.
    opaque: frozenset[int]  # Positions.
    # The positions of the results whose real sizes suit a kernel that has no norm. A norm fixes its
    # width, but such a kernel's is shrunk with the other sizes.
    suit_rows: frozenset[int]


def _suits_rows(layout: Layout) -> bool:
    width = layout.shape[layout.order[-1]] if layout.shape else 0
    is_in_vectors = width > 0 and width % 8 == 0  # Other rows are hardly faster than eager code.
    return is_in_vectors and width <= MAX_WIDTH_WITHOUT_NORM and math.prod(layout.shape) <= MAX_ROWS


def shrink(plan: Any, looks_inside: bool) -> Miniature:
    """Returns the plan's miniature. Without `looks_inside`, all steps are opaque."""
    dims: dict[int, Any] = {~slot: _fresh(each.shape) for slot, each in plan.leaf_layouts.items()}
    opaque = set()
    for position in plan.live:
        form, sources = plan.forms[position], plan.sources[position]
        if form.name == "part":
            dims[position] = dims[sources[0]][form.args[1]]
            opaque |= {position} if sources[0] in opaque else set()
            continue
        results = [_fresh(each.shape) for each in form.results]
        if not (looks_inside and _relate(form, [dims[source] for source in sources], results)):
            opaque.add(position)
        dims[position] = tuple(results) if form.returns_tuple else results[0]

    def each_dim(value: Any) -> list[Dim]:
        return [dim for part in value for dim in part] if isinstance(value, tuple) else value

    atoms = dict.fromkeys(_atoms(*(dim for value in dims.values() for dim in each_dim(value))))
    taken = {atom.size for atom in atoms if atom.is_fixed}
    small = itertools.cycle([size for size in _SMALL_SIZES if size not in taken][:2])
    sizes = {atom: atom.size if atom.is_fixed else next(small) for atom in atoms}

    def shape_of(value: Any) -> tuple:
        if isinstance(value, tuple):
            return tuple(map(shape_of, value))
        return tuple(math.prod(sizes[atom] for atom in _atoms(dim)) for dim in value)

    shapes = {source: shape_of(value) for source, value in dims.items()}
    ends = plan.live if looks_inside and plan.may_hold_stage else ()
    suit_rows = (at for at in ends if _suits_rows(plan.forms[at].results[0]))
    return Miniature(shapes, frozenset(opaque), frozenset(suit_rows))
