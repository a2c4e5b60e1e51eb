"""What `fuse` tells its caller."""

from collections import Counter


class FuseReport:
    """It fills in as the model runs. A place is a norm in one kind of block, named by the first."""

    def __init__(self) -> None:
        self.missed: dict[str, str] = {}  # Why a neighbour, or a whole block, was left alone.
        self.places: dict[str, str] = {}  # The function that took each place's neighbours.

    @property
    def fused(self) -> dict[str, int]:
        """For each function, the number of places where it absorbed a neighbour."""
        return dict(Counter(self.places.values()))

    def __repr__(self) -> str:
        lines = [f"fusednorm: fused {len(self.places)}, missed {len(self.missed)}"]
        lines += [f"  fused {place}: {function}" for place, function in self.places.items()]
        lines += [f"  missed {place}: {reason}" for place, reason in self.missed.items()]
        return "\n".join(lines)


def summary(error: Exception) -> str:
    return " ".join([f"{type(error).__name__}:", *map(str.strip, str(error).splitlines()[:2])])
