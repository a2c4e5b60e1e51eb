"""Counts the norm classes in transformers, diffusers and timm that `fusednorm.patch` recognises.

    python -m scripts.census [--verbose] [--quick] [LIBRARY ...]

Each patched instance is then checked against an unpatched copy, by code that shares nothing with
the probe: other inputs, other weights, gradients included. It runs on the GPU if there is one.
The exit status is 1 if any class is patched wrongly, or a library falls below its required share.
"""

import argparse
import ast
import contextlib
import copy
import importlib
import importlib.util
import inspect
import itertools
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor, nn

import fusednorm

LIBRARIES = ("transformers", "diffusers", "timm")
REQUIRED_SHARE = {"transformers": 0.95, "diffusers": 0.9}
WIDTH = 48
DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# What is counted: classes named as norms, less the kinds that fusednorm has no kernels for,
# and less blocks that hold submodules, whose inner norms are patched on their own.
NORM_CLASS = re.compile(r"^class (\w*(?:Norm(?![a-z])|RMS_?norm)\w*)\(.*\n(?:[ )].*\n|\n)*", re.M)
OTHER_KINDS = re.compile(r"(Batch|Evo|Response|No)Norm")
SET_UP_METHODS = ("__init__", "extra_repr", "reset_parameters")

# Values for the constructor arguments that have no default; any other is taken to be a width.
ARGUMENTS = {
    "eps": 1e-6,
    "group_size": WIDTH // 4,
    "num_groups": 4,
    "config": SimpleNamespace(hidden_size=WIDTH, eps=1e-6, rms_norm_eps=1e-6, layer_norm_eps=1e-6),
}
# Each class is also built with each of these that its constructor takes.
VARIANTS = (
    {"data_format": "channels_first"},
    {"elementwise_affine": False},
    {"with_scale": False},
    {"bias": True},
    {"images": False},
    {"channel_first": False},
    {"group_size": WIDTH // 4},
    {"n_groups": 4},
    {"num_groups": 4},
    {"norm_before_gate": False},
    {"hidden_size": (3, WIDTH)},
)
SHAPES = (
    (19, WIDTH),
    (2, 11, WIDTH),
    (2, WIDTH, 11),
    (2, 5, 3, WIDTH),
    (2, WIDTH, 3, 4),
    (1, WIDTH, 2, 3, 4),
)


@dataclass
class Census:
    patched: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    wrong: dict[str, str] = field(default_factory=dict)
    left_out: Counter = field(default_factory=Counter)
    comparisons: int = 0

    @property
    def total(self) -> int:
        return len(self.patched) + len(self.skipped)


def declared_classes(library: str) -> Iterator[tuple[str, str, str]]:
    """(module, class name, source), from the files, so that only those with a norm are imported."""
    root = Path(importlib.util.find_spec(library).origin).parent
    for path in sorted(root.rglob("*.py")):
        # transformers generates its modeling files from the modular ones.
        if not path.name.startswith(("modular_", "dummy_", "convert_")):
            module = ".".join(path.relative_to(root.parent).with_suffix("").parts)
            for match in NORM_CLASS.finditer(path.read_text(encoding="utf-8")):
                yield module.removesuffix(".__init__"), match[1], match[0]


def computation(source: str) -> str:
    """A class's bases and methods, without its name, docstrings or constructor."""
    cls = ast.parse(source).body[0]
    methods = [m for m in cls.body if getattr(m, "name", "__init__") not in SET_UP_METHODS]
    statements = [s for m in methods for s in m.body[ast.get_docstring(m) is not None :]]
    return "".join(map(ast.dump, cls.bases + statements))


def instances(cls: type[nn.Module]) -> list[nn.Module]:
    """The default instance, then the variants that can be built."""
    parameters = inspect.signature(cls).parameters
    required = {
        name: ARGUMENTS.get(name, WIDTH)
        for name, p in parameters.items()
        if p.kind == p.POSITIONAL_OR_KEYWORD and (p.default is p.empty or name == "hidden_size")
    }
    passes_on = any(p.kind == p.VAR_POSITIONAL for p in parameters.values())
    positional = [WIDTH] if passes_on and not required else []
    variants = [variant for variant in VARIANTS if variant.keys() <= parameters.keys()]
    built = []
    for variant in [{}, *variants]:
        with contextlib.suppress(Exception):  # Not a configuration that this class takes.
            built.append(cls(*positional, **required | variant))
    return built


def holds_submodules(cls: type[nn.Module]) -> bool:
    """For a class that cannot be built here. Only a constructor that makes layers says yes."""
    layer = r"self\.\w+ = (nn\.(?!Parameter|Buffer)[A-Z]|[A-Z]\w+\()"
    is_model = hasattr(cls, "from_pretrained")
    return is_model or re.search(layer, inspect.getsource(cls.__init__)) is not None


def outcome(module: nn.Module, inputs: list[Tensor], autocast: bool) -> list[Tensor]:
    """The output, then the gradients of the inputs and the parameters."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.autocast(inputs[0].device.type, torch.bfloat16, enabled=autocast):
        output = module(*leaves)
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    leaves += module.parameters()
    return [output, *torch.autograd.grad(output, leaves, grad, materialize_grads=True)]


def difference(
    ours: list[Tensor], theirs: list[Tensor], narrowest: torch.dtype, same_bits: bool
) -> str | None:
    for index, (actual, expected) in enumerate(zip(ours, theirs, strict=True)):
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return f"result {index} has another dtype or shape"
        if not expected.isfinite().all():
            continue  # The original overflowed fp16.
        error = (actual.double() - expected.double()).norm() / expected.double().norm()
        # Our gradients skip the roundings of the original's 16-bit backward.
        allowed = max(2e-5, (1 if index == 0 else 4) * torch.finfo(narrowest).eps)
        if not (error <= allowed or torch.equal(actual, expected)):
            return f"result {index} is off by {error:.1e}"
    actual, expected = ours[0], theirs[0]
    if actual.squeeze().stride() != expected.squeeze().stride():
        return f"the output has strides {actual.stride()}, not {expected.stride()}"
    if same_bits and actual.dtype != torch.float32 and (actual != expected).float().mean() > 0.02:
        return "the output is rounded differently"
    return None


def verify(patched: nn.Module, original: nn.Module, device: str) -> tuple[int, str | None]:
    """How many calls were compared, and the first difference."""
    arguments = list(inspect.signature(original.forward).parameters.values())
    values = [torch.randn_like(parameter) * 0.5 + 0.7 for parameter in original.parameters()]
    calls = itertools.product(SHAPES, range(1, min(len(arguments), 2) + 1), DTYPES)
    compared = 0
    same_bits = "more exact" not in str(fusednorm.patch(patched))
    for index, (shape, count, parameter_dtype) in enumerate(calls):
        for module in (patched, original):
            module.to(device, parameter_dtype).train(index % 2 == 0)
            for parameter, value in zip(module.parameters(), values, strict=True):
                parameter.data.copy_(value)
        cases = [(parameter_dtype, 1.0, False), (parameter_dtype, 2e-3, False)]
        if parameter_dtype == torch.float32:
            cases += [(torch.float32, 1e-6, False), (torch.float32, 1e6, False)]
            cases += [(torch.bfloat16, 1.0, False), (torch.bfloat16, 1.0, True)]
        else:
            cases += [(torch.float32, 1.0, False)]
        for number, (dtype, scale, autocast) in enumerate(cases):
            inputs = [(torch.randn(shape) + 0.3) * scale, torch.randn(shape)][:count]
            inputs = [tensor.to(device, dtype) for tensor in inputs]
            if (index + number) % 3 == 0:
                inputs = [t.transpose(1, -1).contiguous().transpose(1, -1) for t in inputs]
            try:
                theirs = outcome(original, inputs, autocast)
            except Exception:
                continue  # Not a call that this class takes.
            compared += 1
            narrowest = max(dtype, parameter_dtype, key=lambda d: torch.finfo(d).eps)
            try:
                ours = outcome(patched, inputs, autocast)
            except Exception as error:
                return compared, f"raised {error!r}"
            fault = difference(ours, theirs, narrowest, same_bits)
            if fault and not same_bits:  # Its statistics, and even its eps, may be rounded.
                wide = outcome(copy.deepcopy(original).float(), [t.float() for t in inputs], False)
                theirs = [t.detach().copy_(w) for t, w in zip(theirs, wide, strict=True)]
                fault = difference(ours, theirs, narrowest, same_bits)
            if fault:
                call = f"{count} x {dtype} {list(shape)} * {scale}, {parameter_dtype} parameters"
                return compared, f"{call}, autocast {autocast}: {fault}"
    return compared, None if compared else "no call could be compared"


def count_class(census: Census, label: str, cls: type[nn.Module], device: str) -> None:
    modules = instances(cls)
    if list(modules[0].children()) if modules else holds_submodules(cls):
        census.left_out["blocks with submodules"] += 1
        return
    if not modules:
        census.skipped[label] = "the census could not build it"
    for module in modules:
        original = copy.deepcopy(module)
        report = fusednorm.patch(module)
        if module is modules[0] and "" in report.patched:
            census.patched[label] = report.patched[""]
        elif module is modules[0]:
            census.skipped[label] = report.skipped[""]
        if report.patched:
            compared, fault = verify(module, original, device)
            census.comparisons += compared
            if fault:
                census.wrong[label] = fault


def take_census(library: str, device: str, quick: bool) -> Census:
    census = Census()
    same_code: dict[str, str] = {}
    for module_name, name, source in declared_classes(library):
        if OTHER_KINDS.search(name):
            census.left_out["batch and response norms"] += 1
            continue
        label = f"{module_name.rpartition('.')[2]}.{name}"
        if quick and computation(source) in same_code:
            census.patched[label] = same_code[computation(source)]
            continue
        try:
            cls = getattr(importlib.import_module(module_name), name)
        except Exception as error:
            census.skipped[label] = f"the census could not import it ({type(error).__name__})"
            continue
        if isinstance(cls, type) and issubclass(cls, nn.Module):
            count_class(census, label, cls, device)
        if quick and label in census.patched:
            same_code[computation(source)] = census.patched[label]
    return census


def print_census(library: str, census: Census, verbose: bool) -> None:
    version = importlib.import_module(library).__version__
    fp32_only = sum("NOT fused" in formula for formula in census.patched.values())
    print(
        f"{library} {version}: patched {len(census.patched)} of {census.total} norm classes "
        f"({len(census.patched) / census.total:.0%}), {fp32_only} of them not in 16 bits; "
        f"{len(census.wrong)} wrong in {census.comparisons} compared calls"
    )
    kinds = Counter(re.sub(r" over .*?, eps [^,]*", "", text) for text in census.patched.values())
    for kind, count in kinds.most_common():
        print(f"  {count:4d} {kind}")
    for kind, count in census.left_out.items():
        print(f"  not counted: {count} {kind}")
    for verb, outcomes in (
        ("patched", census.patched if verbose else {}),
        ("skipped", census.skipped),
        ("WRONG", census.wrong),
    ):
        for label, text in outcomes.items():
            print(f"  {verb} {label}: {text}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("libraries", nargs="*", metavar="LIBRARY", help=", ".join(LIBRARIES))
    parser.add_argument("--verbose", action="store_true", help="list the patched classes too")
    parser.add_argument(
        "--quick", action="store_true", help="examine one of each set of classes with the same code"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    passed = True
    for library in options.libraries or LIBRARIES:
        if importlib.util.find_spec(library) is None:
            print(f"{library}: not installed")
            passed &= not options.libraries
            continue
        census = take_census(library, device, options.quick)
        print_census(library, census, options.verbose)
        required = REQUIRED_SHARE.get(library, 0.0) * census.total
        passed &= not census.wrong and len(census.patched) >= required
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
