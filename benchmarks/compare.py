"""Races fusednorm against PyTorch and its peers, as a share of the memory limit.

A case is OP:SIZES[:DTYPE], such as rms:4096x1024:fp16. The dtype is bf16 unless given.
"""

import re
import sys

from . import report, runner
from .cases import Case
from .contenders import CONTENDERS
from .operations import OPS
from .suites import HOST, STANDARD


def main() -> int:
    operations = "\n".join(f"  {name:<14}{op.sizes:<28}{op.about}" for name, op in OPS.items())
    parser = runner.make_parser("compare", f"{__doc__}\n{operations}", ",".join(CONTENDERS))
    case_list = {"nargs": "*", "type": runner.case_argument, "metavar": "CASE"}
    parser.add_argument("cases", **case_list, help="your own, in place of the standard ones")
    parser.add_argument("--only", default="", metavar="REGEX", help="keep the cases that match")
    parser.add_argument(
        "--host",
        **case_list,
        default=[Case.parse(text) for text in HOST],
        help=f"where host time is measured; give none to skip it (default: {' '.join(HOST)})",
    )
    arguments = parser.parse_args()
    cases = arguments.cases or [Case.parse(text) for text in STANDARD]
    cases = [case for case in cases if re.search(arguments.only, str(case))]
    if not cases:
        parser.error(f"no case matches {arguments.only!r}")
    results = runner.run(arguments, cases, arguments.host)
    report.publish(arguments.out)
    return int(runner.we_failed(results))


if __name__ == "__main__":
    sys.exit(main())
