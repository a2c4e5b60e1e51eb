"""Small problems that between them take each fusion through each kernel family."""

import dataclasses

import pytest

from tests.support.calls import CHANNEL, FUSIONS, make_call
from tests.support.devices import plan_for

# (batch, length, width). No row count fills its last tile, and no width fills its last warp.
ROW_SHAPES = {
    "narrow": (3, 86, 40),
    "row": (2, 9, 1544),
    "ragged": (2, 9, 769),
    "cluster": (2, 2, 20488),
    "streaming": (2, 2, 20488),
}
COLUMN_SHAPES = {"column": (2, 72, 97), "ragged_column": (3, 35, 96), "tall_column": (2, 8, 2056)}


@dataclasses.dataclass(frozen=True)
class Case:
    fusion: str
    family: str
    device: str

    @property
    def shape(self):
        return (ROW_SHAPES | COLUMN_SHAPES)[self.family]

    def call(self, dtype, shape=None, **options):
        return make_call(self.fusion, shape or self.shape, dtype, self.device, **options)


def families_of(fusion):
    return list(COLUMN_SHAPES if fusion in CHANNEL else ROW_SHAPES)


def prepare(extension, fusion, family):
    plan_for(extension, clusters=family != "streaming")
    return Case(fusion, family, extension.device_type)


def in_every_family(*fusions):
    """Parametrises the `case` fixture over the families of these fusions, or of all."""
    pairs = [(fusion, family) for fusion in fusions or FUSIONS for family in families_of(fusion)]
    return pytest.mark.parametrize("case", pairs, indirect=True, ids="-".join)
