"""The one operation that every public function is a call of, and the three ways to run it.

signature.py declares the operation's operands and options as `Call`. The entry point is
`route.run`, which takes a checked `Call` and chooses among these:

- An ordinary eager call goes straight to the C++ extension, which has its own autograd node. That
  takes the least host time.
- A call that torch must see, because it is traced, transformed or made on a tensor subclass, goes
  through the operator `torch.ops.fusednorm.norm`. library.py defines and implements the operator,
  and derivatives.py gives it autograd and `vmap`.
- A call that the kernels cannot serve, such as one on the CPU or in float64, runs as plain PyTorch
  in reference.py. That formula also supplies higher derivatives.

replay.py spares a repeated eager call all of its Python, from the argument checks to `route.run`.

The other files each handle one special case. into.py writes to tensors that the caller gives, and
overlap.py checks that those are safe to write. pair.py runs two calls in one launch.
subclasses.py unwraps DTensors and nested tensors. combinations.py says which stages go together.
compiler.py and inductor.py serve torch.compile. copies.py changes a tensor's layout quickly.
deferral.py and sums.py serve `fuse` and `patch`, and observer.py serves `recompute`.
"""

from . import compiler, derivatives, library  # noqa: F401 (derivatives registers its rules)

library.on_compile.append(compiler.prepare)
