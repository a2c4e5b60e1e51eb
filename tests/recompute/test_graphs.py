"""What is kept and what is repeated, whatever the graph around an output and the writes to it."""

import gc
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import fusednorm
from fusednorm._op.shared_cast import shared_cast
from tests.recompute.checks import (
    assert_changes_nothing,
    assert_same_bits,
    forward_launches,
    memory_growth,
    memory_of,
    scope,
)

WIDTH = 64


def leaves(device):
    """An input, a weight, a bias, and a matrix for the layer that reads the norm."""
    shapes = (4, 6, WIDTH), (WIDTH,), (WIDTH,), (WIDTH, WIDTH)
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def norm(x, weight, bias):
    return fusednorm.layer_norm(x, WIDTH, weight, bias)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0] + grad * ctx.saved_tensors[0]


READERS = {
    "linear": lambda h, m: F.linear(h, m),
    "three linears": lambda h, m: F.linear(h, m) * F.linear(h, m.t()) + h @ m,
    "transposed": lambda h, m: h.transpose(0, 1).sin(),
    "chunks": lambda h, m: torch.mul(*h.chunk(2, -1)),
    "expanded slice": lambda h, m: h[1:, 2:3].expand(-1, 5, -1).sin(),
    "attention": lambda h, m: F.scaled_dot_product_attention(*[h[None]] * 3),
    "function": lambda h, m: Square.apply(h),
    "our own norm": lambda h, m: fusednorm.rms_norm(h, WIDTH),
}


@pytest.mark.parametrize("reader", READERS)
def test_any_reader_frees_the_output_and_gets_it_back_once(kernels, reader):
    def story(recomputes):
        *arguments, matrix = tensors = leaves(kernels)
        with scope(recomputes):
            out = norm(*arguments)
            memory, loss = memory_of(out), READERS[reader](out, matrix).sum()
        del out
        assert memory.expired() == recomputes
        with forward_launches() as launched:
            grads = torch.autograd.grad(loss, tensors, allow_unused=True)
        assert len(launched) == recomputes
        return grads

    assert_changes_nothing(story)


def test_the_casts_that_autocast_makes_are_dropped(anywhere):
    kept = {}

    def story(recomputes):
        *arguments, matrix = tensors = leaves(anywhere)
        autocast = torch.autocast(anywhere, torch.bfloat16)
        with memory_growth(anywhere) as growth, scope(recomputes), autocast:
            loss = READERS["three linears"](norm(*arguments), matrix).sum()
        kept[recomputes] = growth.bytes
        return torch.autograd.grad(loss, tensors)

    story(False)  # A GPU's first product allocates a workspace.
    assert_changes_nothing(story)
    copies_of_parameters = 2 * 4 * WIDTH
    assert kept[False] - kept[True] >= 3 * 2 * (4 * 6 * WIDTH) - copies_of_parameters


def test_a_cast_that_fuse_shares_is_dropped(kernels):
    def story(recomputes):
        *arguments, _ = leaves(kernels)
        with scope(recomputes):
            first, second = shared_cast(norm(*arguments), torch.bfloat16, 2)
            memory, loss = memory_of(first), (first.sin() * second.mT.cos().mT).sum()
        del first, second
        assert memory.expired() == recomputes
        return torch.autograd.grad(loss, arguments)

    assert_changes_nothing(story)


class Peek(torch.autograd.Function):
    """Saves its input, and tells `seen` where that lies in backward."""

    @staticmethod
    def forward(ctx, x, seen):
        ctx.save_for_backward(x)
        ctx.seen = seen
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.seen.append(memory_of(ctx.saved_tensors[0]))
        return grad, None


@pytest.mark.parametrize("retains", [False, True])
def test_a_repeated_output_is_freed_after_its_last_reader(anywhere, retains):
    x, weight, bias, _ = leaves(anywhere)
    seen, were_freed = [], []
    with fusednorm.recompute():
        out = norm(x, weight, bias)
        out.register_hook(lambda _: were_freed.extend(memory.expired() for memory in seen))
        loss = (Peek.apply(out, seen) + Peek.apply(out, seen)).sum()
    del out
    loss.backward(retain_graph=retains)
    assert seen[0] == seen[1] and were_freed == [True, True]


def test_a_reader_that_backward_never_reaches_keeps_nothing_afterwards(anywhere):
    x, weight, bias, _ = leaves(anywhere)
    seen = []
    with fusednorm.recompute():
        out = norm(x, weight, bias)
        used, unused = Peek.apply(out, seen), out.sin()
    used.sum().backward()
    assert seen[0].expired() and unused.grad_fn is not None


def test_retained_graphs_and_second_derivatives_have_the_same_bits(anywhere):
    def story(recomputes):
        x, weight, bias, matrix = tensors = leaves(anywhere)
        with scope(recomputes):
            out, summed = fusednorm.add_layer_norm(
                x @ matrix, x, WIDTH, weight, bias, dropout_p=0.3
            )
            memory, loss = memory_of(out), (F.linear(out, matrix).sin() * summed).sum()
        del out
        assert memory.expired() == recomputes
        first = torch.autograd.grad(loss, tensors, retain_graph=True)
        again = torch.autograd.grad(loss, tensors, create_graph=True)
        return first, again, torch.autograd.grad(sum(g.square().sum() for g in again), tensors)

    assert_changes_nothing(story)


def test_a_reader_outlives_the_backward_of_the_norm(anywhere):
    def story(recomputes):
        *arguments, matrix = leaves(anywhere)
        with scope(recomputes):
            out = norm(*arguments)
            early = (out @ matrix).sum()
            out.sum().backward()
            late = (out @ matrix).sum()
        return torch.autograd.grad(early, matrix), torch.autograd.grad(late, matrix)

    assert_changes_nothing(story)


@pytest.mark.parametrize("runs_backward", [False, True])
def test_nothing_is_leaked_even_without_the_garbage_collector(anywhere, runs_backward):
    x, weight, bias, matrix = leaves(anywhere)
    gc.disable()
    try:
        with fusednorm.recompute():
            h = x.exp()
            out = norm(h, weight, bias)
            memory, loss = memory_of(h), (out @ matrix).softmax(-1).sum()
            if runs_backward:
                loss.backward()
            else:
                out, loss = out.detach(), None
            del h
            assert memory.expired()
    finally:
        gc.enable()


def test_a_long_chain_of_norms_is_cut_into_short_ones(kernels):
    def story(recomputes):
        x = h = torch.randn(4, WIDTH, device=kernels, requires_grad=True)
        memories = []
        with scope(recomputes):
            for _ in range(12):
                memories.append(memory_of(h := fusednorm.rms_norm(h, WIDTH, eps=0.1)))
            h = h.sin()
        assert sum(memory.expired() for memory in memories) == 9 * recomputes
        with forward_launches() as launched:
            grads = torch.autograd.grad(h.sum(), x)
        assert len(launched) == 9 * recomputes
        return grads

    assert_changes_nothing(story)


class DoubleUnseen(torch.autograd.Function):
    """Overwrites its input without telling autograd, as some libraries' RoPE kernels do."""

    @staticmethod
    def forward(ctx, x):
        x.data.mul_(2)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def doubled_without_gradient(h):
    with torch.no_grad():
        h.mul_(2)
    return h


WRITES = {
    "in place": lambda h: h.mul_(2),
    "through a view": lambda h: (h[0].mul_(2), h)[1],
    "without gradient": doubled_without_gradient,
    "before a cast": lambda h: doubled_without_gradient(h).double(),
    "after a cast": lambda h: doubled_without_gradient(h.double()),
    "in a kernel": DoubleUnseen.apply,
    "in a kernel, before a cast": lambda h: DoubleUnseen.apply(h).double(),
}


@pytest.mark.parametrize("shape", [(WIDTH,), (6, WIDTH)], ids=["rows", "reshaped"])
@pytest.mark.parametrize("write", WRITES)
def test_an_output_that_was_written_to_is_saved(anywhere, write, shape):
    def story(recomputes):
        x = leaves(anywhere)[0]
        with scope(recomputes):
            loss = WRITES[write](fusednorm.layer_norm(x, shape)).sin().sum()
        return torch.autograd.grad(loss, x)

    assert_changes_nothing(story)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_bias_or_a_shift_may_change_before_backward(kernels, dtype):
    def story(recomputes):
        x, weight, bias, matrix = leaves(kernels)
        scale, shift = (torch.randn(4, WIDTH, device=kernels, dtype=dtype) for _ in range(2))
        with scope(recomputes):
            out = fusednorm.adaln_modulate(x, scale, shift, weight=weight, bias=bias)
            memory, loss = memory_of(out), (out.float() @ matrix).sum()
        del out
        assert memory.expired() == recomputes
        shift.zero_(), bias.data.zero_()
        return torch.autograd.grad(loss, [x, matrix])

    assert_changes_nothing(story)


@pytest.mark.parametrize("changed", ["input", "weight", "matrix", "another layer's result"])
def test_a_change_to_what_backward_needs_raises(anywhere, changed):
    x, weight, bias, matrix = leaves(anywhere)
    with fusednorm.recompute():
        h = x * 2
        result = (norm(h, weight, bias) @ matrix).exp()
    with torch.no_grad():
        {"input": h, "weight": weight, "matrix": matrix}.get(changed, result).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(result.sum(), matrix if changed == "input" else x)


def test_other_kinds_of_saved_tensors_pass_through(kernels):
    def story(recomputes):
        *arguments, matrix = tensors = leaves(kernels)
        sparse = torch.eye(24, device=kernels).to_sparse()
        with scope(recomputes):
            rows = torch.sparse.mm(sparse, norm(*arguments).flatten(0, 1))
            pairs = torch.view_as_complex(norm(*arguments).unflatten(-1, (-1, 2)))
            loss = (rows @ matrix).sum() + (pairs * pairs.conj()).real.sum()
            nested = torch.nested.as_nested_tensor([rows[:2], rows[2:]]).double()
            loss = loss + (nested * nested).to_padded_tensor(0).sum()
        return torch.autograd.grad(loss, tensors)

    assert_changes_nothing(story)


def test_a_dispatch_mode_sees_the_saving(anywhere):
    def story(recomputes):
        *arguments, matrix = tensors = leaves(anywhere)
        with FlopCounterMode(display=False), scope(recomputes):
            out = norm(*arguments)
            memory, loss = memory_of(out), (out @ matrix).sum()
        del out
        assert memory.expired() == recomputes
        return torch.autograd.grad(loss, tensors)

    assert_changes_nothing(story)


def test_the_scope_ends_with_an_exception_and_belongs_to_its_thread(anywhere):
    x, weight, bias, matrix = leaves(anywhere)
    were_freed = []

    def forward():
        out = norm(x, weight, bias)
        memory, _product = memory_of(out), out @ matrix
        del out
        were_freed.append(memory.expired())

    with pytest.raises(KeyboardInterrupt), fusednorm.recompute():
        with fusednorm.recompute():
            forward()
        forward()
        (thread := threading.Thread(target=forward)).start()
        thread.join()
        raise KeyboardInterrupt
    forward()
    assert were_freed == [True, True, False, False]


@pytest.mark.gpu
def test_a_reader_on_another_stream_saves_the_output(kernels):
    *arguments, matrix = leaves(kernels)
    stream = torch.cuda.Stream()
    with fusednorm.recompute():
        out = norm(*arguments)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            result = out.sin()
    torch.cuda.synchronize()
    expected, memory = out.detach().clone(), memory_of(out)
    del out
    assert not memory.expired()
    assert_same_bits(result.grad_fn._saved_self, expected)


def test_the_extensions_hooks_run_no_python(device):
    x, weight, bias, matrix = leaves(device)
    norm(x, weight, bias)  # From now on, this call is replayed.
    files = set()
    with fusednorm.recompute():
        sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename))
        try:
            out = norm(x, weight, bias)
            memory, loss = memory_of(out), (out @ matrix).sum()
            del out
            assert memory.expired()
            with torch.autograd.set_multithreading_enabled(False):
                loss.backward()
        finally:
            sys.setprofile(None)
    assert __file__ in files and not [file for file in files if "_recompute" in file]
