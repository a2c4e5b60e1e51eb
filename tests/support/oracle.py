"""What a call should return, written without the product's own reference code."""

import functools
import math

import torch
import torch.nn.functional as F

from tests.support import dropout
from tests.support.calls import SEED


def is_grouped(call):
    return call.function in ("group_norm", "instance_norm")


def is_l2(call):
    return call.function == "l2_norm"


def is_modulated(call):
    return "scale" in call.tensors


def is_centred(call):
    if is_grouped(call):
        return True
    if is_modulated(call):
        return call.options.get("norm", "layer") == "layer"
    return "layer" in call.function


def is_stepwise(call):
    return (
        call.options.get("rounding", "stepwise" if "adaln" in call.function else "once")
        == "stepwise"
    )


def gates_first(call):
    return "gate" in call.tensors and call.options.get("gate_first", False)


def gates_after(call):
    return "gate" in call.tensors and not gates_first(call)


def rotates(call):
    return "cos" in call.tensors


def eps_of(call):
    if is_l2(call):
        return call.options.get("eps", 1e-12)
    default = 1e-6 if "adaln" in call.function else 1e-5 if is_centred(call) else None
    eps = call.options.get("eps", default)
    return torch.finfo(torch.float32).eps if eps is None else eps


def result_dtypes(call):
    dtypes = {name: t.dtype for name, t in call.tensors.items()}
    out = dtypes["x"]
    if is_stepwise(call) and not (is_modulated(call) or gates_after(call) or is_grouped(call)):
        parameters = [dtypes[name] for name in ("weight", "bias", "cos", "sin") if name in dtypes]
        out = functools.reduce(torch.promote_types, parameters, out)
    results = {"out": call.options.get("out_dtype") or out}
    if "residual" in dtypes:
        promoted = torch.promote_types(dtypes["x"], dtypes["residual"])
        results["summed"] = call.options.get("residual_dtype") or promoted
    return results


def row_mean(call, values):
    """The mean over each set of elements that share statistics, broadcastable against x."""
    if is_grouped(call):
        groups = call.options.get("num_groups", values.shape[1])
        means = values.unflatten(1, (groups, -1)).flatten(2).mean(2)
        return _with_trailing_ones(call, means.repeat_interleave(values.shape[1] // groups, 1))
    if size := call.options.get("group_size"):
        return values.unflatten(-1, (-1, size)).mean(-1).repeat_interleave(size, -1)
    if "dim" in call.options:
        return values.mean(call.options["dim"], keepdim=True)
    rank = len(call.options.get("normalized_shape", [None])) + call.options.get("across_heads", 0)
    return values.mean(tuple(range(-rank, 0)), keepdim=True)


def _with_trailing_ones(call, tensor):
    return tensor.reshape(tensor.shape + (1,) * (call.x.dim() - 2))


def aligned(call, tensors):
    """The operands, reshaped to broadcast against x."""

    def align(name, tensor):
        if is_grouped(call):
            return tensor if name == "x" else _with_trailing_ones(call, tensor)
        if name in ("weight", "bias", "pre_bias") and "dim" in call.options:
            trailing = call.x.dim() - 1 - call.options["dim"] % call.x.dim()
            return tensor.reshape(tensor.shape + (1,) * trailing)
        if name in ("weight", "bias") and call.options.get("across_heads"):
            return tensor.reshape(call.x.shape[-2:])
        if name in ("scale", "shift", "branch_scale") and is_modulated(call):
            if tensor.dim() == 2:
                return tensor[:, None]
            if tensor.dim() == 4:
                return tensor[:, :, 0].repeat_interleave(call.options["frame_seqlen"], 1)
        return tensor

    return {name: align(name, tensor) for name, tensor in tensors.items()}


def offsets(call):
    """What is added to the operands that multiply."""
    return {
        "weight": call.options.get("weight_offset", 0.0),
        "scale": float(call.options.get("add_one_to_scale", True)),
    }


def activate(call, gate):
    return torch.sigmoid(gate) if call.options.get("activation") == "sigmoid" else F.silu(gate)


def factors(call, tensors):
    """The operands as they enter the arithmetic: offsets added and the gate activated."""
    result = {n: t + offsets(call)[n] if n in offsets(call) else t for n, t in tensors.items()}
    if "gate" in result:
        result["gate"] = activate(call, result["gate"])
    return result


def dropped(call, x, sign=lambda number: number):
    """After dropout and a branch_scale that is a number."""
    if share := call.options.get("dropout_p"):
        width = math.prod(call.options.get("normalized_shape", x.shape[-1:]))
        kept = dropout.kept(SEED, x.shape, width, share).to(x.device)
        x = x * kept * (1 / (1 - share) if share < 1 else 0)
    return x * sign(call.options["branch_scale"]) if "branch_scale" in call.options else x


def before_norm(call, operands, sign=lambda number: number):
    """What is normalised, from aligned factors."""
    if "pre_bias" in operands:
        return operands["x"] + operands["pre_bias"]
    if "residual" in operands:
        branch = dropped(call, operands["x"], sign) * operands.get("branch_scale", 1)
        return operands["residual"] + branch
    return operands["x"] * operands["gate"] if gates_first(call) else operands["x"]


def statistics(call, values):
    """The mean, which is zero for RMSNorm, and the reciprocal of the standard deviation."""
    if is_l2(call):
        length = torch.linalg.vector_norm(values, dim=call.options.get("dim", -1), keepdim=True)
        return values.new_zeros(()), 1 / length.clamp(min=eps_of(call))
    mean = row_mean(call, values) if is_centred(call) else values.new_zeros(())
    return mean, (row_mean(call, (values - mean).square()) + eps_of(call)).rsqrt()


def rotate(call, values, cos, sin, first_sign=-1):
    """`first_sign` goes with the sine in the first column of each pair."""
    width = cos.shape[-1]
    column = torch.arange(width, device=values.device)
    if call.options.get("interleaved"):
        is_first, distance = column % 2 == 0, 1
    else:
        is_first, distance = column < width // 2, width // 2
    partners = values.index_select(-1, torch.where(is_first, column + distance, column - distance))
    turned = torch.where(is_first, first_sign * partners, partners)
    return torch.cat([values[..., :width] * cos + turned * sin, values[..., width:]], -1)


def activates(call):
    return "gate" not in call.tensors and call.options.get("activation") is not None


def activated(call, y):
    if not activates(call):
        return y
    return {
        "silu": lambda: y * y.sigmoid(),
        "relu": lambda: y.clamp(min=0),
        "leaky_relu": lambda: y.where(y > 0, y * call.options.get("negative_slope", 0.01)),
        "gelu": lambda: y * torch.special.ndtr(y),
        "gelu_tanh": lambda: y * (math.sqrt(8 / math.pi) * (y + 0.044715 * y**3)).sigmoid(),
    }[call.options["activation"]]()


def after_norm(call, operands, normalised, first_sign=-1):
    """The output before any activation, from aligned factors."""
    gain = call.options.get("gain", 1)
    out = normalised * (gain if first_sign < 0 else abs(gain)) * operands.get(
        "weight", 1
    ) + operands.get("bias", 0)
    if rotates(call):
        return rotate(call, out, operands["cos"], operands["sin"], first_sign)
    if is_modulated(call):
        return out * operands["scale"] + operands.get("shift", 0)
    return out * operands["gate"] if gates_after(call) else out


def what_is_normalised(call, rounded_sum):
    """The rounded sum of a residual or, stepwise, of a pre_bias; None if there is neither."""
    given = aligned(call, call.tensors)
    if "pre_bias" in given and is_stepwise(call) and given["pre_bias"].dtype == call.x.dtype:
        return (given["x"] + given["pre_bias"]).detach() if call.x.element_size() == 2 else None
    return rounded_sum


def formula(call, upstream, rounded_sum=None, dtype=torch.float64):
    """The outputs, and each operand's gradient as "d_<name>", with no rounding in between.

    A fused add normalises its rounded sum, so the formula is evaluated at `rounded_sum`.
    """
    leaves = call.mapped(lambda t: t.to(dtype)).requiring_grad(call.tensors).tensors
    operands = aligned(call, factors(call, leaves))
    values = before_norm(call, operands)
    outputs = {"summed": values} if "residual" in leaves else {}
    if (rounded_sum := what_is_normalised(call, rounded_sum)) is not None:
        values = rounded_sum.to(dtype) + (values - values.detach())
    mean, rstd = statistics(call, values)
    outputs["out"] = activated(call, after_norm(call, operands, (values - mean) * rstd))
    return detached(outputs) | gradients(outputs, upstream, leaves)


def eager(call):
    """The outputs of the eager PyTorch code that the call replaces, rounding as that does."""
    given = aligned(call, call.tensors)
    wide = factors(call, {name: t.float() for name, t in given.items()})
    dtypes, narrow = result_dtypes(call), call.x.dtype
    outputs = {}
    if "residual" in given:
        source = given if is_stepwise(call) else wide
        branch = dropped(call, source["x"]) * source.get("branch_scale", 1)
        outputs["summed"] = (wide["residual"] + branch.float()).to(dtypes["summed"])
    values = outputs["summed"].float() if outputs else before_norm(call, wide)
    if "pre_bias" in given and is_stepwise(call):
        values = (given["x"] + given["pre_bias"]).float()
    normalised = _pytorch_norm(call, values)

    if not is_stepwise(call):
        out = after_norm(call, wide, normalised)
    elif is_modulated(call) or is_grouped(call):
        out = (normalised * wide.get("weight", 1) + wide.get("bias", 0)).to(narrow)
        out = (out * (offsets(call)["scale"] + given.get("scale", 0)) + given.get("shift", 0)).to(
            narrow
        )
    else:
        out = normalised.to(narrow) * call.options.get("gain", 1)
        if "weight" in given:
            out = (wide["weight"] * out).to(torch.promote_types(given["weight"].dtype, narrow))
        out = out + given.get("bias", 0)
        if gates_after(call):
            out = (out * wide["gate"]).to(narrow)
        if rotates(call):
            out = rotate(call, out, given["cos"], given["sin"])
    if activates(call):
        name = call.options["activation"]
        options = {
            "gelu_tanh": {"approximate": "tanh"},
            "leaky_relu": {"negative_slope": call.options.get("negative_slope", 0.01)},
        }
        out = getattr(F, name.removesuffix("_tanh"))(out, **options.get(name, {}))
    return {"out": out.to(dtypes["out"])} | outputs


def _pytorch_norm(call, values):
    if is_grouped(call):
        groups = call.options.get("num_groups", values.shape[1])
        return torch.group_norm(values.contiguous(), groups, eps=eps_of(call))
    if is_l2(call):
        return F.normalize(values, dim=call.options.get("dim", -1), eps=eps_of(call))
    norm = F.layer_norm if is_centred(call) else F.rms_norm
    if size := call.options.get("group_size"):
        return norm(values.unflatten(-1, (-1, size)), (size,), eps=eps_of(call)).flatten(-2)
    if call.options.get("across_heads"):
        return norm(values, values.shape[-2:], eps=eps_of(call))
    dim = call.options.get("dim", -1)
    shape = call.options.get("normalized_shape", (values.shape[dim],))
    return norm(values.movedim(dim, -1), shape, eps=eps_of(call)).movedim(-1, dim)


def gradients(outputs, upstream, leaves):
    """{"d_<name>": gradient} for the leaves that require one, given some outputs' gradients."""
    leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    if not upstream or not leaves:
        return {}
    values = torch.autograd.grad(
        [outputs[name] for name in upstream],
        list(leaves.values()),
        [grad.to(outputs[name].dtype) for name, grad in upstream.items()],
        # Only the sum leaves operands out; a gradient missing otherwise is a fault.
        allow_unused="out" not in upstream,
        materialize_grads="out" not in upstream,
    )
    return {f"d_{name}": value for name, value in zip(leaves, values, strict=True)}


def detached(tensors):
    return {name: tensor.detach() for name, tensor in tensors.items()}
