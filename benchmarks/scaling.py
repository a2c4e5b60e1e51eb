"""Shows what ten times the rows cost, in time and in peak memory."""

import sys

from . import report, runner
from .cases import Case

# One for each kernel family and fusion. The first size is the one that grows.
CASES = [
    "rms:4096x4096",
    "ln:262144x64",
    "ln:16384x1001",
    "rms:256x65536",
    "rms:16x1048576",
    "add:4096x4096",
    "gate:4096x4096",
    "ada:1x7x1560x1536",
    "addada:1x7x1560x1536",
    "chan:20x256x56x56",
]


def main() -> int:
    parser = runner.make_parser("scaling", __doc__, "ours")
    parser.add_argument("cases", nargs="*", type=runner.case_argument, metavar="CASE")
    arguments = parser.parse_args()
    cases = arguments.cases or map(Case.parse, CASES)
    results = runner.run(arguments, [c for case in cases for c in (case, report.grown(case))])
    report.publish(arguments.out)
    return int(runner.we_failed(results))


if __name__ == "__main__":
    sys.exit(main())
