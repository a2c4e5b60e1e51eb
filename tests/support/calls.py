"""A call of a public function as data, and a catalogue of random ones."""

import contextlib
import dataclasses
from unittest import mock

import torch

import fusednorm

FP16, BF16, FP32 = DTYPES = (torch.float16, torch.bfloat16, torch.float32)
TABLES = ("cos", "sin")
SEED = 0x299F31D0A4093822  # Of every Call's dropout.


@contextlib.contextmanager
def _fixed_seed(function):
    """The function's recordings are set aside, because a replay would draw a real seed."""
    with (
        mock.patch("torch.randint", lambda *_, device: torch.tensor([SEED], device=device)),
        mock.patch.dict(function.memo, clear=True),
    ):
        yield


@dataclasses.dataclass(frozen=True)
class Call:
    """`tensors` and `options` are keyed by argument name, with "x" for the first argument."""

    function: str
    tensors: dict
    options: dict

    def __call__(self):
        """Returns {"out": ...}, with "summed" too if there is a residual."""
        arguments = {**self.tensors, **self.options}
        if "cos" in arguments:
            arguments.setdefault("weight", None)
        takes_shape = self.function not in ("group_norm", "instance_norm", "l2_norm")
        if "gated" in self.function:
            arguments.setdefault("gate", None)
        if takes_shape and not arguments.keys() & {"normalized_shape", "scale", "gate", "cos"}:
            arguments["normalized_shape"] = (self.x.shape[arguments.get("dim", -1)],)
        if self.function == "layer_norm_rope":
            arguments.setdefault("bias", None)
        function = getattr(fusednorm, self.function)
        with _fixed_seed(function) if "dropout_p" in arguments else contextlib.nullcontext():
            result = function(arguments.pop("x"), **arguments)
        if "residual" in arguments:
            return dict(zip(("out", "summed"), result, strict=True))
        return {"out": result}

    def __repr__(self):
        tensors = [
            f"{name}={short_name(t.dtype)}{list(t.shape)} strides {t.stride()}+{t.storage_offset()}"
            for name, t in self.tensors.items()
        ]
        options = [f"{name}={value!r}" for name, value in self.options.items()]
        return f"{self.function}({', '.join(tensors + options)})"

    @property
    def x(self):
        return self.tensors["x"]

    def with_tensors(self, **changes):
        """A tensor given as None is left out."""
        tensors = {name: t for name, t in (self.tensors | changes).items() if t is not None}
        return dataclasses.replace(self, tensors=tensors)

    def with_options(self, **changes):
        return dataclasses.replace(self, options=self.options | changes)

    def mapped(self, change, names=None):
        """Applies `change` to each of the named tensors that the call has, or to all."""
        names = self.tensors if names is None else names
        return self.with_tensors(**{n: change(t) for n, t in self.tensors.items() if n in names})

    @property
    def trainable(self):
        """Rotary tables are constants, unless a test asks for their gradients by name."""
        return {name: t for name, t in self.tensors.items() if name not in TABLES}

    def requiring_grad(self, names=None):
        names = self.trainable if names is None else names
        return self.mapped(lambda t: t.detach().requires_grad_(), names)


# Each fusion's function, operands beside x, and options. An operand's shape is spelt with
# B(atch), L(ength), F(rames), C(hannels) and R(otary width), and x is BLC. The channel norms take
# x as BCL.
FUSIONS = {
    "layer": ("layer_norm", {"weight": "C", "bias": "C"}, {}),
    "rms": ("rms_norm", {"weight": "C"}, {}),
    "add_layer": ("add_layer_norm", {"residual": "BLC", "weight": "C", "bias": "C"}, {}),
    "add_rms": ("add_rms_norm", {"residual": "BLC", "weight": "C"}, {}),
    "layer_scale": (
        "add_layer_norm",
        {"residual": "BLC", "branch_scale": "C", "weight": "C", "bias": "C"},
        {},
    ),
    "drop_path": ("add_rms_norm", {"residual": "BLC", "branch_scale": "B11", "weight": "C"}, {}),
    "ada_sample": ("adaln_modulate", {"scale": "BC", "shift": "BC"}, {}),
    "ada_frame": (
        "adaln_modulate",
        {"scale": "BF1C", "shift": "BF1C", "weight": "C", "bias": "C"},
        {},
    ),
    "ada_token": (
        "adaln_modulate",
        {"scale": "BLC", "shift": "BLC", "weight": "C"},
        {"norm": "rms"},
    ),
    "add_ada": (
        "add_adaln_modulate",
        {"residual": "BLC", "branch_scale": "B1C", "scale": "B1C", "shift": "B1C"},
        {},
    ),
    "gate_after": ("gated_rms_norm", {"gate": "BLC", "weight": "C"}, {}),
    "gate_first": ("gated_rms_norm", {"gate": "BLC", "weight": "C"}, {"gate_first": True}),
    "gate_layer": ("gated_layer_norm", {"gate": "BLC", "weight": "C", "bias": "C"}, {}),
    "rope": ("rms_norm_rope", {"weight": "C", "cos": "B1R", "sin": "B1R"}, {}),
    "rope_interleaved": (
        "rms_norm_rope",
        {"weight": "C", "cos": "BLR", "sin": "BLR"},
        {"interleaved": True},
    ),
    "rope_layer": ("layer_norm_rope", {"weight": "C", "bias": "C", "cos": "B1R", "sin": "B1R"}, {}),
    "layer_silu": ("layer_norm", {"weight": "C", "bias": "C"}, {"activation": "silu"}),
    "layer_pre_bias": ("layer_norm", {"weight": "C", "bias": "C", "pre_bias": "C"}, {}),
    "l2": ("l2_norm", {"weight": "C", "bias": "C"}, {"gain": 23.7}),
    "channel_l2": (
        "l2_norm",
        {"weight": "C", "pre_bias": "C"},
        {"dim": 1, "gain": -7.0, "activation": "silu"},
    ),
    "channel_silu": ("rms_norm", {"weight": "C"}, {"dim": 1, "activation": "silu"}),
    "channel_layer": ("layer_norm", {"weight": "C", "bias": "C"}, {"dim": 1}),
    "channel_rms": ("rms_norm", {"weight": "C"}, {"dim": 1}),
}
# A row's mask depends on its place, and a number is no tensor, so most properties leave these out.
BRANCHES = {
    "dropout": ("add_layer_norm", FUSIONS["add_layer"][1], {"dropout_p": 0.1}),
    "dropout_layer_scale": ("add_layer_norm", FUSIONS["layer_scale"][1], {"dropout_p": 0.5}),
    "dropout_drop_path": ("add_rms_norm", FUSIONS["drop_path"][1], {"dropout_p": 0.3}),
    "damped": ("add_rms_norm", FUSIONS["add_rms"][1], {"branch_scale": 0.7}),
    "damped_dropout": (
        "add_rms_norm",
        FUSIONS["add_rms"][1],
        {"branch_scale": -3, "dropout_p": 0.2},
    ),
    "damped_ada": (
        "add_adaln_modulate",
        {"residual": "BLC", "scale": "B1C"},
        {"branch_scale": 0.7},
    ),
}
PLAIN = ("layer", "rms")
ROPES = ("rope", "rope_interleaved", "rope_layer")
CHANNEL = ("channel_layer", "channel_rms", "channel_silu", "channel_l2")
ROW_FUSIONS = tuple(name for name in FUSIONS if name not in CHANNEL)


def make_call(fusion, shape, dtype, device, *, operands=None, rotary_width=None, **options):
    """A call with random operands. `shape` is (B, L, C); `operands` adds or respells some."""
    function, spellings, defaults = (FUSIONS | BRANCHES)[fusion]
    spellings = {"x": "BCL" if fusion in CHANNEL else "BLC"} | spellings | (operands or {})
    spellings = {name: spelling for name, spelling in spellings.items() if spelling}
    batch, length, width = shape
    if rotary_width is None:  # As wide as it can be while an aligned row stays aligned.
        rotary_width = width - width % (16 if width % 8 == 0 and width > 8 else 2)
    if fusion in ROPES and rotary_width != width:
        options.setdefault("rotary_dim", rotary_width)
    sizes = {"B": batch, "L": length, "C": width, "R": rotary_width, "1": 1}
    if any("F" in spelling for spelling in spellings.values()):
        frames = next((count for count in (3, 2) if length % count == 0), 1)
        sizes["F"] = length // options.setdefault("frame_seqlen", max(length // frames, 1))
    tensors = {
        name: torch.randn([sizes[letter] for letter in spelling], dtype=dtype, device=device)
        for name, spelling in spellings.items()
    }
    tensors["x"] += 0.5  # With a mean of zero, LayerNorm and RMSNorm are hard to tell apart.
    return Call(function, tensors, defaults | options)


def with_heads(call, heads, across):
    """A rotation's columns as several heads, with statistics across them or parameters for each."""
    size = call.x.shape[-1] // heads
    width = min(call.tensors["cos"].shape[-1], size - size % 2)
    call = call.mapped(lambda t: t[..., :width].unsqueeze(-2), TABLES)
    split = ["x"] if across else ["x", "weight", "bias"]
    call = call.mapped(lambda t: t.unflatten(-1, (heads, size)), split)
    return call.with_options(across_heads=across, rotary_dim=width)


def make_group_call(
    shape, groups, dtype, device, operands=("weight", "bias"), last=False, **options
):
    """GroupNorm, or InstanceNorm if `groups` is None. `last` puts the channels last in memory."""
    x = torch.randn(shape, dtype=dtype, device=device) + 0.5
    tensors = {"x": x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x}
    for name in operands:
        sizes = shape[1:2] if name in ("weight", "bias") else shape[:2]
        tensors[name] = torch.randn(sizes, dtype=dtype, device=device)
    if groups is None:
        return Call("instance_norm", tensors, options)
    return Call("group_norm", tensors, {"num_groups": groups} | options)


def short_name(dtype):
    return str(dtype).removeprefix("torch.")
