"""Which stages one call may have. This is `kCombinations` of csrc/core/features.h.

`fuse` must give one answer whether or not the extension is loaded, so it asks this copy. A test
keeps the two equal.
"""

import enum


class Extent(enum.IntEnum):
    """What the statistics of a call span."""

    LAST_DIMENSION = 0
    OTHER_DIMENSION = 1
    GROUPS = 2
    NOTHING = 3


_BRANCH_EXTRAS = {"dropout", "branch_gain", "row_scale", "exact_sum"}
_IMAGE_STAGES = {"pre_bias", "l2", "activate"}

COMBINATIONS = [
    (Extent.LAST_DIMENSION, {"add", *_BRANCH_EXTRAS, "modulate"}),
    (Extent.LAST_DIMENSION, {"add", "quantise"}),
    (Extent.LAST_DIMENSION, {"gate"}),
    (Extent.LAST_DIMENSION, {"rotate"}),
    (Extent.LAST_DIMENSION, _IMAGE_STAGES),
    (Extent.OTHER_DIMENSION, _IMAGE_STAGES),
    (Extent.GROUPS, {"pre_bias", "modulate", "activate"}),
    (Extent.NOTHING, {"gate"}),
    (Extent.NOTHING, {"rotate"}),
    (Extent.NOTHING, {"modulate"}),
]


def combine(extent: Extent, stages: set[str]) -> bool:
    return any(extent == where and stages <= allowed for where, allowed in COMBINATIONS)
