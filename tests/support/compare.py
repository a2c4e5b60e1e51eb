"""Runs a call on the kernels and compares it with the float64 formula."""

import contextlib
import dataclasses

import torch

from tests.support import oracle, tolerance
from tests.support.launches import kernels, recorded_launches


@dataclasses.dataclass
class Outcome:
    results: dict  # "out", "summed", and "d_<operand>" for each gradient
    forward: list  # a Kernel for each launch
    backward: list


def check(call, upstream=None, wanted=None):
    """Asserts that our kernels run the call, rightly and without touching its arguments.

    `upstream` maps outputs to their gradients, and `wanted` names the operands to differentiate.
    Both default to all; `wanted=()` is inference.
    """
    if upstream is None:
        upstream = {} if wanted == () else random_upstream(call)
    arguments = call.tensors | {f"d_{name}": grad for name, grad in upstream.items()}
    originals = {name: tensor.clone() for name, tensor in arguments.items()}
    outcome = run(call, upstream, wanted)

    upstream = {name: originals[f"d_{name}"] for name in upstream}
    if call.options.get("in_place"):
        arguments.pop("d_out", None)
    assert_same_bits(arguments, originals, f"{call} overwrote its")
    assert_matches_formula(call, upstream, outcome.results)
    return outcome


def run(call, upstream, wanted=None):
    """Runs forward and backward, with outputs and scratch poisoned, and insists on our kernels."""
    with poisoned_allocations():
        outcome = _run_once(call, upstream, wanted)
    # Outside deterministic mode, CUDA tensors come straight from the allocator, as users' do.
    if call.x.is_cuda and not call.options.get("in_place") and call.x.numel() < 2**28:
        usual = _run_once(call, upstream, wanted).results
        assert_same_bits(usual, outcome.results, "deterministic mode changes the bits of")
    return outcome


def _run_once(call, upstream, wanted):
    call = call.requiring_grad(wanted)
    with recorded_launches() as forward:
        outputs = call()
    with recorded_launches() as backward:
        gradients = oracle.gradients(outputs, upstream, call.tensors)
    if call.x.numel():
        assert forward, f"forward fell back to PyTorch in {call}"
        # A loss on the sum alone involves no norm.
        if gradients and "out" in upstream:
            assert backward, f"backward fell back to PyTorch in {call}"
    return Outcome(oracle.detached(outputs) | gradients, kernels(forward), kernels(backward))


def random_upstream(call):
    upstream = {
        name: torch.randn(call.x.shape, dtype=dtype, device=call.x.device)
        for name, dtype in oracle.result_dtypes(call).items()
    }
    if "relu" in (call.options.get("activation") or ""):
        # At the kink, a rounding of the input changes the slope.
        kinked = oracle.formula(call.with_options(activation=None), {})["out"].abs() < 1e-3
        upstream["out"].masked_fill_(kinked, 0)
    return upstream


def assert_matches_formula(call, upstream, results):
    """Checks the shape, dtype and every element of each of `results`."""
    dtypes = oracle.result_dtypes(call) | {f"d_{n}": t.dtype for n, t in call.tensors.items()}
    exact = oracle.formula(call, upstream, results.get("summed"))
    for name, got in results.items():
        assert (got.shape, got.dtype) == (exact[name].shape, dtypes[name]), f"{name} of {call}"
    dtypes = {name: dtypes[name] for name in results}
    allowed = tolerance.allowances(call, upstream, results.get("summed"), exact, dtypes)
    for name, got in results.items():
        error = (got - exact[name]).abs()
        # The second test admits a result that rightly overflows its dtype.
        wrong = ~((error <= allowed[name]) | (got == exact[name].to(got.dtype)))
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            raise AssertionError(
                f"{name} is wrong in {int(wrong.sum())} of {got.numel()} elements. At {at} it is "
                f"{got[at]:.9g}, not {exact[name][at]:.9g} ± {allowed[name][at]:.3g}, in {call}"
            )


def assert_same_bits(results, expected, context="different bits in"):
    for name, got in results.items():
        assert (got.shape, got.dtype) == (expected[name].shape, expected[name].dtype), name
        bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[got.element_size()]
        same = torch.equal(got.view(bits), expected[name].view(bits))
        assert same, f"{context} {name}"


def errors_beside_pytorch(call):
    """For each result: our largest error, eager PyTorch's, and a rounding of its largest value."""
    upstream = random_upstream(call)
    ours = run(call, upstream).results
    leaves = call.requiring_grad()
    outputs = oracle.eager(leaves)
    theirs = oracle.detached(outputs) | oracle.gradients(outputs, upstream, leaves.tensors)

    def errors(results):
        exact = oracle.formula(call, upstream, results.get("summed"))
        return {name: (got - exact[name]).abs().max().item() for name, got in results.items()}

    our_errors, their_errors = errors(ours), errors(theirs)
    return {
        name: (
            our_errors[name],
            their_errors[name],
            torch.finfo(t.dtype).eps * t.abs().max().item(),
        )
        for name, t in theirs.items()
    }


@contextlib.contextmanager
def poisoned_allocations():
    """In deterministic mode PyTorch fills every `empty` tensor with NaN."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)
