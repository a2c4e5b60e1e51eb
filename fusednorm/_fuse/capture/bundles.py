"""The steps that the tape has put off, in bundles of those that feed each other.

A step is known by its *position* in its bundle. Each of its inputs has a *source*: the position of
an earlier step, or ~n for the nth *leaf*, which is an ordinary tensor that the bundle reads.
"""

import math
import weakref
from typing import Any

from torch import Tensor

from ..._torch.internals import storage_of
from .ambient import Ambient
from .forms import Form
from .lazy import Lazy, Step, make_lazy
from .operations import GATE_ACTIVATIONS, Kind

_ROOTS = {"sqrt", "rsqrt", "pow"}
_TAKE_WEIGHTS = (Kind.NORM, Kind.CONVOLUTION, Kind.PRODUCT)
# A bundle keeps its leaves alive, so a loop that adds up many terms is flushed on the way.
_MOST_LEAVES = 4
_MOST_STEPS = 128
NO_LAZY = type(None)  # In the place of a weak reference: calling it gives None.


def is_root(form: Form) -> bool:
    """Whether it may take the square root in a norm that is written out."""
    return form.name in _ROOTS and not (form.name == "pow" and type(form.args[-1]) is int)


class Recipe:
    """A bundle's steps without its tensors. Equal bundles share one, which holds their plans."""

    def __init__(self) -> None:
        self.steps: tuple[tuple[Form, tuple[int, ...]], ...] = ()
        self.has_norm = self.reduces = self.has_root = self.is_full = False
        self.norms: tuple[int, ...] = ()  # The positions of the norms, and of the roots.
        self.names: tuple[str, ...] = ()  # Those of the steps' operations.
        self.moves = False  # Whether a step cuts or joins, as those of a rotation do.
        self.cuts_heads = False  # Whether a step may begin a rotation that has no norm.
        self.convolves = False
        self.plans: dict[tuple, Any] = {}
        self._leaf_bytes: dict[int, int] = {}
        self._largest_bytes = 0
        self._longer: dict[tuple, Recipe] = {}

    @property
    def may_hold_stage(self) -> bool:
        """Whether its steps could hold a stage that needs no norm (../unnormed.py)."""
        names = set(self.names)
        has_partner = self.cuts_heads or not names.isdisjoint(["add", *GATE_ACTIVATIONS])
        return "addcmul" in names or ("mul" in names and has_partner)

    @property
    def may_take_bias(self) -> bool:
        """Whether a step could take in a convolution's bias (../convolutions.py)."""
        return self.convolves and not {"add", "leaky_relu", *GATE_ACTIVATIONS}.isdisjoint(
            self.names
        )

    @property
    def ending(self) -> tuple[str, ...]:
        """The names of the steps from the first norm on."""
        return self.names[self.norms[0] :] if self.norms else ()

    def extended(self, form: Form, sources: tuple[int, ...]) -> "Recipe":
        if longer := self._longer.get((form, sources)):
            return longer
        longer = Recipe()
        longer.steps = (*self.steps, (form, sources))
        longer.names = (*self.names, form.name)
        longer.moves = self.moves or form.kind is Kind.MOVE
        longer.cuts_heads = self.cuts_heads or form.cuts_heads
        longer.convolves = self.convolves or form.kind is Kind.CONVOLUTION
        longer.has_norm = self.has_norm or form.kind is Kind.NORM
        longer.reduces = self.reduces or form.kind is Kind.REDUCE
        takes_root = self.reduces and is_root(form)
        longer.has_root = self.has_root or takes_root
        longer.norms = self.norms + (len(self.steps),) * (takes_root or form.kind is Kind.NORM)
        activations = zip(
            sources[: 1 if form.kind in _TAKE_WEIGHTS else None], form.inputs, strict=False
        )
        # What follows the first norm has room of its own, however much came before it.
        starts_anew = (longer.has_norm or longer.reduces) and not (self.has_norm or self.reduces)
        earlier = {} if starts_anew else self._leaf_bytes
        longer._leaf_bytes = earlier | {s: _nbytes(t) for s, t in activations if s < 0}
        sizes = [self._largest_bytes, *longer._leaf_bytes.values(), *map(_nbytes, form.results)]
        longer._largest_bytes = max(sizes)
        longer.is_full = sum(longer._leaf_bytes.values()) > _MOST_LEAVES * max(sizes)
        for part in form.parts:
            longer = longer.extended(part, (len(self.steps),))
        return self._longer.setdefault((form, sources), longer)

    def joined(self, other: "Recipe", slots: tuple[int, ...]) -> "Recipe":
        """Appends the other's steps. `slots` gives the new index of each of the other's leaves."""
        if longer := self._longer.get((other, slots)):
            return longer
        longer, offset = self, len(self.steps)
        for form, sources in other.steps:
            if form.name != "part":  # Those come with the step that they take apart.
                moved = tuple(s + offset if s >= 0 else ~slots[~s] for s in sources)
                longer = longer.extended(form, moved)
        return self._longer.setdefault((other, slots), longer)


def _nbytes(layout: Any) -> int:
    return math.prod(layout.shape) * layout.dtype.itemsize


class Bundle:
    """A recipe with the tensors and numbers of one call.

    csrc/binding/shortcuts.cpp repeats what `__init__`, `add` and `take_in` do, and so
    depends on these attributes.
    """

    __slots__ = (
        "tape", "ambient", "journal", "recipe", "leaves", "versions", "numbers", "lazies", "places",
        "sites", "names",
    )  # fmt: skip

    def __init__(self, tape: Any, ambient: Ambient, journal: Any, recipe: Recipe) -> None:
        self.tape, self.ambient, self.journal, self.recipe = tape, ambient, journal, recipe
        self.leaves: list[Tensor] = []
        self.versions: list[int] = []  # Each leaf's version when first read; -1 if it has none.
        self.numbers: list = []
        self.lazies: list = []  # Weak references, so that we can tell which results Python holds.
        self.places: list[str] = []  # The report's name for each of `recipe.norms`.
        self.sites: dict[int, Any] = {}  # Where steps were called, while the tape is learning.
        self.names: dict[int, Any] = {}  # What identifies them in a checkpoint's recomputation.

    def add(self, form: Form, tensors: list, numbers: Any, target: Any = None) -> Any:
        """Returns the step's lazy result. That is `target` if the step modifies a lazy in place."""
        sources = tuple(t._step.position if type(t) is Lazy else ~self._slot(t) for t in tensors)
        self.recipe = self.recipe.extended(form, sources)
        self.numbers += numbers
        if target is not None and target._step is not None:
            self.lazies[target._step.position] = NO_LAZY
        if not form.parts:
            return self._represent_next(make_lazy() if target is None else target, form.results[0])
        self.lazies.append(NO_LAZY)
        return tuple(self._represent_next(make_lazy(), layout) for layout in form.results)

    def _represent_next(self, lazy: Any, layout: Any) -> Lazy:
        lazy._step = Step(self, len(self.lazies), layout)
        self.lazies.append(weakref.ref(lazy))
        return lazy

    def _slot(self, leaf: Tensor, version: int | None = None) -> int:
        for slot, known in enumerate(self.leaves):
            if known is leaf:
                return slot
        self.leaves.append(leaf)
        self.versions.append(_version_of(leaf) if version is None else version)
        return len(self.leaves) - 1

    def take_in(self, other: "Bundle") -> None:
        offset = len(self.lazies)
        slots = tuple(map(self._slot, other.leaves, other.versions))
        self.recipe = self.recipe.joined(other.recipe, slots)
        for position, reference in enumerate(other.lazies, offset):
            if (lazy := reference()) is not None:
                lazy._step = tuple.__new__(Step, (self, position, lazy._step.layout, None))
        self.lazies += other.lazies
        self.numbers += other.numbers
        self.places += other.places
        if other.sites or other.names:
            self.sites |= {position + offset: site for position, site in other.sites.items()}
            self.names |= {position + offset: name for position, name in other.names.items()}

    def has_room_for(self, form: Form, tensors: list) -> bool:
        """A full bundle still takes a step that keeps nothing more alive, such as a norm."""
        if len(self.recipe.steps) >= _MOST_STEPS:
            return False
        activations = tensors[:1] if form.kind in _TAKE_WEIGHTS else tensors
        is_own = (type(each) is Lazy and each._step.owner is self for each in activations)
        return not self.recipe.is_full or all(is_own)

    def reads(self, storages: set[int]) -> bool:
        return not storages.isdisjoint(map(storage_of, self.leaves))

    def is_twin_of(self, other: Any) -> bool:
        """Whether both end in the same steps and read some of the same memory, as q and k do."""
        if type(other) is not Bundle or other.recipe.ending != self.recipe.ending:
            return False
        is_alike = other.ambient == self.ambient and other.journal is self.journal
        return is_alike and other.reads({*map(storage_of, self.leaves)})

    def keep_contents(self, leaf: Tensor) -> None:
        """Holds on to a leaf's present memory, because it is about to be given another.

        An offloaded weight may come from another stream, which must not reuse that memory early.
        """
        for slot in [slot for slot, known in enumerate(self.leaves) if known is leaf]:
            if leaf.requires_grad and self.ambient.settings.grad:
                self.flush()
            else:
                self.leaves[slot] = leaf.detach()
            if leaf.is_cuda:
                leaf.record_stream(self.ambient.torch_stream())

    def flush(self) -> None:
        self.tape.flush(self)

    def use(self, lazy: Any) -> Tensor:
        """Flushes the bundle for an operation that reads the lazy, and returns what to read."""
        self.tape.flush(self, lazy._step.position)
        return lazy._step.owner.use(lazy) if type(lazy) is Lazy else lazy

    def expose(self, lazy: Any) -> None:
        """Flushes the bundle, and turns the lazy itself into an ordinary tensor."""
        self.tape.flush(self, lazy._step.position, exposes=True)
        if type(lazy) is Lazy:
            lazy._step.owner.expose(lazy)


def _version_of(tensor: Tensor) -> int:
    return -1 if tensor.is_inference() else tensor._version
