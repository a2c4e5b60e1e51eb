"""One rule for each stage of the kernels. A rule only guesses; growth.py checks each guess.

A rule is given a site, a *region* of cheap nodes just before or after it, the region's last node
`end`, and its `leaves`, which are the tensors that it reads from outside. It yields each way in
which those leaves might be the operands of its stage. It judges by shapes alone, and never by how
the region is spelt, which is why any spelling of a formula is found.
"""

import itertools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..functional._modulation import is_addressable
from ..functional.rotary import packed
from .capture.operations import Kind
from .nodes import facts, is_cast, is_served, number_inputs, tensor_inputs, value
from .regions import is_natural, order_of
from .site import Operand, Site, as_it_is, ranked

Guesses = Iterator[tuple[dict[str, Operand], dict[str, Any]]]  # Operands and options.


def cast(site: Site, region: list[Node], end: Node, leaves: list[Node]) -> Guesses:
    if all(map(is_cast, region)):
        yield {}, {}


def affine(site: Site, region: list[Node], end: Node, leaves: list[Node]) -> Guesses:
    if not _is_open(site) or site.has("bias") or not all(_is_vector(site, n, end) for n in leaves):
        return
    if site.has_rows and any(value(leaf).dim() > 1 for leaf in leaves):
        return  # These are the scale and the shift of a batch of one, which `modulation` takes.
    free = ["bias"] if site.has("weight") else ["weight", "bias"]
    for names in itertools.permutations(free, len(leaves)) if leaves else ():
        vectors = (Operand((leaf,), torch.flatten) for leaf in leaves)
        yield dict(zip(names, vectors, strict=True)), {}


def modulation(site: Site, region: list[Node], end: Node, leaves: list[Node]) -> Guesses:
    """A gate first matches as a scale. If an activation made that, `peeled` makes it a gate."""
    if not (site.takes("modulate") and _is_open(site) and (site.spec.groups or is_natural(end))):
        return
    operands: list[Any] = [aligned(site, leaf, end) for leaf in leaves]
    if all(operands) and len({value(leaf).shape for leaf in leaves}) == 1:
        for order, offset in itertools.product(itertools.permutations(operands), (0.0, 1.0)):
            yield dict(zip(("scale", "shift"), order, strict=False)), {"scale_offset": offset}


def residual_after(site: Site, region: list[Node], end: Node, leaves: list[Node]) -> Guesses:
    """A residual that is added to the result, as in OLMo 2, runs as a shift with no scale."""
    is_possible = site.has_rows and site.takes("modulate") and _is_open(site) and is_natural(end)
    if is_possible and len(leaves) == 1 and is_full(leaves[0], end) and not _feeds_norm(end):
        yield {"shift": Operand((leaves[0],))}, {"scale_offset": 1.0}


def _feeds_norm(node: Node) -> bool:
    """Whether a later norm could take the sum in, as its own residual add."""
    passed_on = (user for user in node.users if is_cast(user) or facts(user).kind is Kind.RESHAPE)
    return any("site" in user.meta for user in node.users) or any(map(_feeds_norm, passed_on))


def activation(site: Site, region: list[Node], end: Node, leaves: list[Node]) -> Guesses:
    if leaves or not site.takes("activate"):
        return
    steps = [node for node in region if facts(node).kind is not Kind.COPY]
    names = [facts(node).name for node in steps]
    if names == ["sigmoid", "mul"]:
        yield {}, {"out_activation": "silu"}
    elif names in (["silu"], ["relu"], ["leaky_relu"], ["gelu"]):
        name, slope = activation_name(steps[0]), negative_slope(steps[0])
        yield {}, {"out_activation": name, "negative_slope": slope}


def rotation(site: Site, region: list[Node], end: Node, leaves: list[Node]) -> Guesses:
    """Guesses which leaf is cos and which is sin, and how their entries pair up the columns."""
    *rows, head = value(end).shape
    if not (leaves and site.takes("rotate")):
        return
    tables = [value(leaf) for leaf in leaves]
    if not all(_is_table(table) and _broadcasts(table.shape[:-1], rows) for table in tables):
        return
    if head != site.width:  # Across heads, which must share the tables.
        at = order_of(value(end))[-2] - len(rows) - 1 if rows else -1
        varies = any(t.dim() >= -at and t.shape[at] != 1 for t in tables)
        if varies or value(end).shape[at] * head != site.width:
            return
    readings: Any = list(itertools.permutations((leaf, as_it_is) for leaf in leaves))
    if [table.is_complex() for table in tables] == [True]:
        readings = [[(leaves[0], torch.real), (leaves[0], torch.imag)]]
    elif len(tables) != 2 or any(table.is_complex() for table in tables):
        return
    entries = tables[0].shape[-1]
    if tables[-1].shape[-1] != entries:
        return
    for reading, interleaved, by_pair in itertools.product(readings, (False, True), (False, True)):
        rotated = entries * (2 if by_pair else 1)
        if rotated <= head and rotated % 2 == 0:
            cos, sin = (
                Operand((leaf,), _packing(read) if by_pair else read) for leaf, read in reading
            )
            options: dict[str, Any] = {"interleaved": interleaved, "pair_tables": by_pair}
            options["head_size"] = head * (head != site.width)
            yield {"cos": cos, "sin": sin}, options
            if not by_pair and len(tables) == 2:
                yield {"cos": cos, "sin": Operand(sin.nodes, _unsigning(interleaved))}, options


def rotation_by_matrices(site: Site, region: list[Node], end: Node, leaves: list[Node]) -> Guesses:
    """The leaves are the two columns of a 2 x 2 matrix for each pair, as in Flux's own code."""
    *rows, head = value(end).shape
    if not (len(leaves) == 2 and site.takes("rotate") and head == site.width):
        return
    shape = value(leaves[0]).shape if is_served(leaves[0]) else ()
    is_alike = is_served(leaves[1]) and value(leaves[1]).shape == shape
    if is_alike and shape[-2:] == (head // 2, 2) and _broadcasts(shape[:-2], rows):
        for columns in itertools.permutations(leaves):
            tables = {"cos": Operand(columns, _diagonal), "sin": Operand(columns, _off_diagonal)}
            yield tables, {"interleaved": True}


def _diagonal(first: Tensor, second: Tensor) -> Tensor:
    wide = torch.promote_types(first.dtype, torch.float32)  # Autocast refuses to stack some dtypes.
    return torch.stack([first[..., 0].to(wide), second[..., 1].to(wide)], -1).flatten(-2)


def _off_diagonal(first: Tensor, second: Tensor) -> Tensor:
    return _diagonal(-second, first)


def _is_table(t: Any) -> bool:
    return isinstance(t, Tensor) and t.dim() > 0 and (t.is_floating_point() or t.is_complex())


def _packing(read: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda table: packed(read(table))


def _unsigning(interleaved: bool) -> Callable[[Tensor], Tensor]:
    """For code that only swaps each pair, and keeps the minus sign in its table."""

    def unsigned(sin: Tensor) -> Tensor:
        places = torch.arange(sin.shape[-1], device=sin.device)
        return torch.where(places % 2 == 0 if interleaved else places < len(places) // 2, -sin, sin)

    return unsigned


def residual_add(site: Site, region: list[Node], end: Node, leaves: list[Node]) -> Guesses:
    """Guesses which leaves are the branch, the residual and perhaps the branch's scale."""
    is_allowed = site.takes("add") and site.view is None
    if not (is_allowed and is_natural(end) and is_natural(site.end) and 2 <= len(leaves) <= 3):
        return
    numbers = [number for node in region for number in number_inputs(node)]
    if len(numbers) > 1:
        return
    gains = [
        {"branch_gain": Operand((n,), read)} for n in numbers for read in (_itself, _reciprocal)
    ]
    for (x, residual, *scale), gain in itertools.product(
        itertools.permutations(leaves), gains or [{}]
    ):
        operands: dict[str, Any] = {"x": Operand((x,)), "residual": Operand((residual,))} | gain
        # Two patterns over four dimensions of rows may need more than three strides.
        if scale and value(end).dim() <= 4:
            operands["branch_scale"] = aligned(site, scale[0], end, may_be_one=True)
        if is_full(x, end) and is_full(residual, end) and all(operands.values()):
            yield operands, {"summed_dtype": value(end).dtype}


def _itself(number: Any) -> Any:
    return number * 1.0


def _reciprocal(number: Any) -> Any:
    return 1 / number


def pre_bias(site: Site, region: list[Node], end: Node, leaves: list[Node]) -> Guesses:
    """A convolution's bias and a time embedding, which add up to one operand."""
    full = [leaf for leaf in leaves if is_full(leaf, end)]
    terms: dict[Node, Any] = {n: aligned(site, n, end) for n in leaves if n not in full}
    if not site.takes("pre_bias") or len(full) != 1 or not terms or not all(terms.values()):
        return
    if not site.spec.groups:
        if not all(_is_vector(site, term, end) for term in terms):
            return
        terms = {term: Operand((term,), torch.flatten) for term in terms}
    steps = [term.prepare for term in terms.values()]

    def total(*tensors: Tensor) -> Tensor:
        first, *others = (step(tensor) for step, tensor in zip(steps, tensors, strict=True))
        wide = torch.promote_types(first.dtype, torch.float32)
        return sum(others, first.to(wide)) if others else first

    yield {"x": Operand((full[0],)), "pre_bias": Operand(tuple(terms), total)}, {}


def gate_first(site: Site, region: list[Node], end: Node, leaves: list[Node]) -> Guesses:
    if site.takes("gate") and len(leaves) == 2 and is_natural(site.end):
        for x, gate in itertools.permutations(leaves):
            if is_full(x, end) and is_full(gate, end) and is_gate(gate, region):
                operands = {"x": Operand((x,)), "gate": Operand(tuple(tensor_inputs(gate)))}
                yield operands, {"gate_first": True, "activation": facts(gate).name}


def peeled(site: Site) -> Site:
    """Takes in the step that made the scale: a `1 +`, or an activation that makes it a gate."""
    if not site.has("scale") or site.spec.scale_offset:
        return site
    [scale], prepare = site.operands["scale"]
    source, name = tuple(tensor_inputs(scale)), facts(scale).name
    is_private = set(scale.users) <= set(site.nodes) and site.inputs.count(scale) == 1
    if len(source) != 1 or not is_private or not is_served(source[0]):
        return site
    is_alone = site.has_rows and not site.has("shift") and site.view is None
    if is_alone and is_full(scale, site.end) and is_gate(scale, site.nodes):
        site = site.grown([scale], {"gate": Operand(source)}, {"activation": name})
        del site.operands["scale"]
    elif name == "add" and scale.args in ((*source, 1), (1, *source)) and not scale.kwargs:
        return site.grown([scale], {"scale": Operand(source, prepare)}, {"scale_offset": 1.0})
    return site


ROTATIONS = (rotation, rotation_by_matrices)
AFTER = (cast, affine, modulation, residual_after, *ROTATIONS)
BEFORE = (residual_add, pre_bias, gate_first)


def _is_open(site: Site) -> bool:
    """Whether nothing follows the weight and bias yet."""
    return not site.has("scale", "shift", "gate", "cos") and site.spec.out_activation == "none"


def is_gate(
    node: Node, region: Sequence[Node], names: Container[str] = ("silu", "sigmoid")
) -> bool:
    """Whether the node is one of those activations, and only the region reads it."""
    known = facts(node)
    return known.name in names and not known.is_in_place and set(node.users) <= set(region)


def activation_name(node: Node) -> str:
    return "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else facts(node).name


def negative_slope(node: Node) -> float:
    given: Any = node.kwargs.get("negative_slope", [*node.args, 0.01][1])
    return float(given) if facts(node).name == "leaky_relu" else 0.01


def is_full(leaf: Node, end: Node) -> bool:
    return is_served(leaf) and value(leaf).shape == value(end).shape


def _broadcasts(sizes: Sequence, target: Sequence) -> bool:
    pairs = zip(sizes[::-1], target[::-1], strict=False)
    fits = all(a == 1 or a == b for a, b in pairs)
    return fits and len(sizes) <= len(target)


def _is_vector(site: Site, leaf: Node, end: Node) -> bool:
    return aligned(site, leaf, end) is not None and value(leaf).numel() == site.width


def aligned(site: Site, leaf: Node, end: Node, may_be_one: bool = False) -> Operand | None:
    """Returns the leaf as an operand that broadcasts against the rows, if the kernels can read it.

    With `may_be_one`, it may have a single value for each row.
    """
    dim, rank = site.spec.dim, value(end).dim()
    if not is_served(leaf) or not _broadcasts(value(leaf).shape, value(end).shape):
        return None
    sizes = [1] * (rank - value(leaf).dim()) + list(value(leaf).shape)
    columns = sizes.pop(dim)
    fits = set(sizes[1:]) <= {1} if site.spec.groups else is_addressable([*sizes, columns])
    if not fits or columns not in (site.width, may_be_one and 1):
        return None
    if dim == -1 and value(leaf).dim():
        return Operand((leaf,))
    return Operand((leaf,), lambda tensor: ranked(tensor, rank).movedim(dim, -1))
