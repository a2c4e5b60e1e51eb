"""How far each element may be from the float64 formula.

The allowance is twice plain PyTorch's own error plus a rounding's worth, taken element by element
so that large elements hide nothing in small ones. Arithmetic error is measured against an element's
*magnitude*: its value if no terms had cancelled. That keeps the bound sound for a result that
happens to be near zero, and for a tensor so small that PyTorch happens to be exact.
"""

import torch

from tests.support import oracle

# One rounding of a chain of fp32 operations, reductions and the approximate rsqrt and exp included.
_ARITHMETIC = 8 * torch.finfo(torch.float32).eps
# PyTorch is itself wrong on some hard inputs, and that excuses nothing.
_MOST_CREDITED_TO_PYTORCH = _ARITHMETIC


def allowances(call, upstream, rounded_sum, exact, dtypes):
    """The largest acceptable error in each element of the results named in `dtypes`."""
    pytorch = oracle.formula(call, upstream, rounded_sum, torch.float32)
    magnitudes = _magnitudes(call, upstream, rounded_sum)
    steps = _intermediate_roundings(call)
    result = {}
    for name, dtype in dtypes.items():
        magnitude = magnitudes[name]
        relative = ((pytorch[name] - exact[name]).abs() / magnitude).nan_to_num(0, 0)
        theirs = relative.max().clamp(max=_MOST_CREDITED_TO_PYTORCH)
        allowed = (2 * theirs + _ARITHMETIC) * magnitude
        for step in steps.get(name, ()):
            # Later factors enlarge a step's underflow too.
            allowed = allowed + _rounding(step, magnitude + 16 * torch.finfo(step).tiny)
        result[name] = allowed + _rounding(dtype, exact[name].abs() + allowed)
    return result


def _rounding(dtype, size):
    info = torch.finfo(dtype)
    return info.eps / 2 * size.clamp(min=info.tiny)


def _intermediate_roundings(call):
    """The dtypes that each result is rounded to on its way."""
    if not oracle.is_stepwise(call):
        return {}
    steps = {
        "out": [call.x.dtype]
        * (
            3
            + oracle.is_l2(call)
            + oracle.activates(call)
            + oracle.gates_after(call)
            + oracle.rotates(call) * (1 + ("bias" in call.tensors))
        )
    }
    if oracle.is_modulated(call):
        steps["out"].append(call.tensors["scale"].dtype)
    steps["summed"] = [call.x.dtype] * len(call.options.keys() & {"dropout_p", "branch_scale"})
    if "branch_scale" in call.tensors:
        steps["summed"] += [torch.promote_types(call.x.dtype, call.tensors["branch_scale"].dtype)]
    return steps


def _magnitudes(call, upstream, rounded_sum):
    """The formula and its gradients, with every term taken positive."""
    signed = call.mapped(lambda t: t.detach().double()).tensors
    factors = oracle.factors(call, signed)
    leaves = {name: factor.abs().requires_grad_() for name, factor in factors.items()}
    operands = oracle.aligned(call, leaves)
    upstream = {name: grad.double().abs() for name, grad in upstream.items()}

    values = oracle.before_norm(call, oracle.aligned(call, factors))
    rounded_sum = oracle.what_is_normalised(call, rounded_sum)
    values = values if rounded_sum is None else rounded_sum.double()
    mean, rstd = oracle.statistics(call, values)
    plain = ((values - mean) * rstd).abs()
    # Centring adds the error of the mean: that of a sum, then one rounding to fp32.
    centring = oracle.row_mean(call, plain) + mean.abs() * rstd / 8
    normalised = (plain + centring * oracle.is_centred(call)).requires_grad_()

    before = oracle.before_norm(call, operands, abs)
    out = oracle.after_norm(call, operands, normalised, first_sign=1)
    result = oracle.detached({"out": out, "summed": before})
    if not upstream:
        return result

    d_out = upstream.get("out", torch.zeros_like(out))
    if oracle.activates(call):
        # No slope is over 1.2, and none changes faster than its argument does.
        d_out = d_out * (1.2 + out.detach())
    (d_norm,) = torch.autograd.grad(out, normalised, d_out, retain_graph=True)
    rough = normalised.detach()
    count = (
        call.x.shape[call.options.get("dim", -1)] if oracle.is_l2(call) else 1
    )  # Sums, not means.
    d_before = upstream.get("summed", 0) + rstd * (
        d_norm
        + oracle.row_mean(call, d_norm) * oracle.is_centred(call)
        + count * rough * oracle.row_mean(call, d_norm * plain)
        + count * plain * oracle.row_mean(call, d_norm * rough)
    )
    outputs = {"out": out, "before": before}
    result |= oracle.gradients(outputs, {"out": d_out, "before": d_before}, leaves)
    if "gate" in signed:
        # The terms of either activation's slope are no larger than this.
        result["d_gate"] = result["d_gate"] * signed["gate"].sigmoid() * (1 + signed["gate"].abs())
    return result
