"""Looks for cliffs: times 128 MB tensors over widths from 32 to 131072."""

import sys

from . import report, runner
from .cases import Case
from .operations import DTYPES

TENSOR_BYTES = 128 << 20
POWERS_OF_TWO = [1 << power for power in range(5, 18)]
IN_MODELS = [96, 192, 320, 768, 1152, 1536, 2240, 2880, 3584, 5120, 7168, 12288, 18432, 53248]
# Just past a round size, where a tile is emptiest.
AWKWARD = [72, 136, 264, 520, 1032, 2056, 4104, 8200, 16392, 32776]
UNALIGNED = [33, 127, 257, 769, 1001, 1366, 4097, 10001, 16383]
WIDTHS = sorted(POWERS_OF_TWO + IN_MODELS + AWKWARD + UNALIGNED)


def make_cases(kinds: list[str], dtypes: list[str], widths: list[int]) -> list[Case]:
    return [
        Case(kind, (max(round(TENSOR_BYTES / DTYPES[dtype].itemsize / width), 1), width), dtype)
        for kind in kinds
        for dtype in dtypes
        for width in widths
    ]


def main() -> int:
    parser = runner.make_parser("widths", __doc__, "ours")
    kinds = ["rms", "ln", "add", "add32", "gate"]
    parser.add_argument("--ops", nargs="+", choices=kinds, default=kinds[:2])
    parser.add_argument("--dtypes", nargs="+", choices=list(DTYPES), default=list(DTYPES))
    parser.add_argument("--widths", nargs="+", type=int, default=WIDTHS, metavar="WIDTH")
    arguments = parser.parse_args()
    if min(arguments.widths) < 1:
        parser.error("a width must be at least 1")
    results = runner.run(arguments, make_cases(arguments.ops, arguments.dtypes, arguments.widths))
    report.publish(arguments.out)
    return int(runner.we_failed(results))


if __name__ == "__main__":
    sys.exit(main())
