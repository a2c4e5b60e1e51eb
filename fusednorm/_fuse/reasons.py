"""Explains to the user why something beside a norm was not fused with it."""

from torch.fx import Node

from . import nodes, regions
from .capture.operations import Kind
from .nodes import facts, tensor_inputs, value
from .site import Site


def left_beside(site: Site) -> str | None:
    """Says, for the report, why a neighbour that looks fusable was left out."""
    [x] = site.operands["x"].nodes
    # A table of positions, for one, is neither a residual nor a bias.
    is_term = (value(term).numel() in (value(x).numel(), site.width) for term in tensor_inputs(x))
    if site.summed is None and facts(x).name == "add" and regions.before(x) and all(is_term):
        if site.has_rows and not regions.is_natural(x):
            return "the sum before it is transposed in memory; make its terms contiguous"
        return "the sum before it is used too early, or is no residual add that it can take"
    telling = nodes.ARITHMETIC - {"add"} | nodes.ACTIVATIONS
    readers = _readers_beyond_moves(site.end)
    if not any(facts(reader).name in telling for reader in readers):
        return None
    if any(facts(user).is_opaque and facts(user).moves for user in _moves_after(site.end)):
        return "what follows it works on a part of its result, such as a slice of the tokens"
    is_shared = not regions.after(site.end)
    return "its result is used again" if is_shared else "what follows it is no fusion of ours"


def _moves_after(node: Node) -> list[Node]:
    users = [user for user in node.users if facts(user).moves or facts(user).kind is Kind.COPY]
    return [each for user in users for each in (user, *_moves_after(user))]


def _readers_beyond_moves(node: Node) -> list[Node]:
    moves = _moves_after(node)
    return [user for each in (node, *moves) for user in each.users if user not in moves]
