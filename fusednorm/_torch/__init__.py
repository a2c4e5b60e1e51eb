"""Everything that relies on torch's private names, or on how its tools work inside.

Any release of torch may change these, so they are kept in one folder.

private.py has the names that the functions and `patch` use. If one is missing, the package warns
and does without what needs it. internals.py has those that `fuse` stands on, and fails to import
instead. So does graph.py, which reads autograd's graph for `recompute`. checkpoints.py finds the
activation checkpoint that a call runs under. tools.py knows what FSDP, DeepSpeed, pruning and
parametrizations do to a module.

The last two files serve the probe of `patch`, which calls a module to learn what it computes.
modes.py sets the gradient and autocast modes for such a call, and sizes.py gives it symbolic sizes.
"""
