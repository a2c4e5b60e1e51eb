"""Small problems that between them take each fusion through each kernel family."""

import dataclasses

import pytest

from tests.support.calls import CHANNEL, FUSIONS, make_call
from tests.support.devices import KIB, plan_for
from tests.support.pairs import covering_pairs, readable

# Each family's (batch, length, width), and the GPU to plan for. Little shared memory sends modest
# widths across clusters or to the streaming kernels. No shape fills its last tile.
ROW_FAMILIES = {
    "narrow": ((7, 86, 40), {"multiprocessors": 2}),
    "row": ((3, 9, 1544), {"multiprocessors": 2}),
    "unaligned": ((2, 9, 769), {}),
    "cluster": ((2, 2, 18440), {"shared_bytes": 32 * KIB}),
    "streaming": ((2, 2, 8203), {"shared_bytes": 5 * KIB, "clusters": False}),
}
COLUMN_FAMILIES = {
    "column": ((2, 72, 97), {}),
    "unaligned_column": ((3, 35, 96), {}),
    "paired_unaligned_column": ((2, 30, 40), {}),
    "deep_column": ((2, 40, 1031), {"multiprocessors": 2}),
    "half_unaligned_cluster_column": ((2, 28, 520), {"multiprocessors": 1}),
    "tall_unaligned_column": ((2, 8, 4104), {"shared_bytes": 48 * KIB, "clusters": False}),
}
# These share their code with the families above, and most are slow to emulate.
COMBINED_FAMILIES = {
    "short": ((3, 9, 1544), {"multiprocessors": 132}),
    "short_narrow": ((3, 9, 80), {"multiprocessors": 132}),
    "narrow_unaligned": ((3, 86, 19), {}),
    "unaligned_cluster": ((2, 2, 16383), {"shared_bytes": 32 * KIB}),
    "streaming_cluster": ((2, 2, 20001), {"shared_bytes": 5 * KIB}),
}
FAMILIES = ROW_FAMILIES | COLUMN_FAMILIES | COMBINED_FAMILIES


@dataclasses.dataclass(frozen=True)
class Case:
    fusion: str
    family: str
    device: str

    @property
    def shape(self):
        return FAMILIES[self.family][0]

    def plan(self, extension, **changes):
        plan_for(extension, **FAMILIES[self.family][1] | changes)

    def call(self, dtype, shape=None, **options):
        return make_call(self.fusion, shape or self.shape, dtype, self.device, **options)


def families_of(fusion, combined=False):
    if fusion in CHANNEL:
        return list(COLUMN_FAMILIES)
    return list(ROW_FAMILIES | COMBINED_FAMILIES if combined else ROW_FAMILIES)


def in_every_family(*fusions, combined=False, **parameters):
    """Parametrises the `case` fixture over the families of these fusions, or of all.

    Each value of the further `parameters` meets each fusion and each family, but not each case.
    """
    fusions, cases = fusions or FUSIONS, []
    for alike in ([f for f in fusions if f not in CHANNEL], [f for f in fusions if f in CHANNEL]):
        if alike:
            chosen = covering_pairs(alike, families_of(alike[0], combined), *parameters.values())
            cases += [((fusion, family), *values) for fusion, family, *values in chosen]
    return pytest.mark.parametrize(["case", *parameters], cases, indirect=["case"], ids=readable)
