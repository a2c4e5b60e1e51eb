"""The report that `patch` returns, and the wording of each formula in it."""

from collections import defaultdict
from dataclasses import dataclass

import torch

from .._op.signature import KERNEL_DTYPES
from .findings import Findings
from .formula import Formula

_NAMES_SHOWN = 3


@dataclass(frozen=True, repr=False)
class PatchReport:
    """The outcome of `patch`, by module name. The model itself is named ""."""

    patched: dict[str, str]  # This has the formula that each module was found to compute.
    skipped: dict[str, str]  # This says why each module that looks like a norm was left alone.

    def __repr__(self) -> str:
        lines = [f"fusednorm: patched {len(self.patched)}, skipped {len(self.skipped)}"]
        lines += grouped_lines("patched", self.patched) + grouped_lines("skipped", self.skipped)
        return "\n".join(lines)


def grouped_lines(verb: str, outcomes: dict[str, str]) -> list[str]:
    """Returns two lines for each outcome: what it is, and the first few modules that have it."""
    groups, lines = defaultdict(list), []
    for name, outcome in outcomes.items():
        groups[outcome].append(name or "(the model)")
    for outcome, names in groups.items():
        shown = ", ".join(names[:_NAMES_SHOWN])
        more = ", ..." if len(names) > _NAMES_SHOWN else ""
        lines += [f"  {verb} {len(names)}: {outcome}", f"    {shown}{more}"]
    return lines


def describe(findings: Findings) -> str:
    """Describes a module's formula in one line, for tensors of one dtype and no autocast."""
    uniform = {kind: formula for kind, formula in findings.formulas.items() if kind.is_uniform()}
    # The most telling call has a second input, and is in bfloat16, where the rounding order shows.
    kind = max(uniform, key=lambda kind: (kind.second is not None, kind.x == torch.bfloat16))
    formula = uniform[kind]
    spec = formula.spec
    if spec.groups:
        parts = [f"GroupNorm of {formula.shape[0]} channels in {spec.groups} groups"]
        if formula.by_frame:
            parts.append("frame by frame")
    elif spec.l2:
        parts = [f"L2 norm over {_extent(formula, kind.rank)}"]
    else:
        parts = [f"{'LayerNorm' if spec.centre else 'RMSNorm'} over {_extent(formula, kind.rank)}"]
    parts.append(f"eps {spec.eps:g}")
    if spec.weight_offset:
        parts.append(f"weight + {spec.weight_offset:g}")
    if spec.gain != 1:
        parts.append(f"gain {spec.gain:g}")
    if spec.summed_dtype:
        parts.append("residual added first")
    elif kind.second:
        parts.append(f"{spec.activation} gate {'first' if spec.gate_first else 'after'}")
    if spec.out_activation != "none":
        parts.append(f"then {spec.out_activation}")
    if not all(found.same_bits for found in uniform.values()):
        parts.append("more exact in 16 bits, where the original may round its statistics")
    confirmed = {other.x for other in findings.formulas if not other.autocast}
    if missing := [str(d).removeprefix("torch.") for d in KERNEL_DTYPES if d not in confirmed]:
        parts.append(f"NOT fused in {' or '.join(missing)}, where it computes something else")
    else:
        parts.append("rounds stepwise" if spec.step_dtype else "rounds once")
    return ", ".join(parts) + (f"; {findings.reason}" if findings.reason else "")


def _extent(formula: Formula, rank: int) -> str:
    """Describes which elements share their statistics."""
    extent = str(list(formula.shape)) if formula.shape else "any width"
    if formula.spec.dim != -1:
        extent += f" in dimension {formula.spec.dim + rank}"
    return extent + (f" in groups of {formula.group_size}" if formula.group_size else "")
