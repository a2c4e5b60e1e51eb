"""Captures a block's operations while its own Python runs.

Nothing here reads or replaces the block's code, so hooks, caches, branches, exceptions and other
people's kernels all mean what they always did. Instead, the *tape* (tape.py) sees each call of a
torch function. It lets most of them run, and puts off those that a norm might absorb: sums,
products, casts and views (operations.py). Such a *step* returns a *lazy* tensor (lazy.py), which
knows its shape and dtype (forms.py) but has no values yet. Steps that feed each other form a
*bundle* (bundles.py). When something needs a lazy's values, its bundle is *flushed* (flush.py): it
is rewritten once (../plans.py), the rewrite runs, and each lazy turns into an ordinary tensor.

A rewrite skips some intermediate results and saves other tensors than the original did. Five files
make sure that nobody can tell:

- leftovers.py computes a skipped result if it is needed after all.
- switches.py gives such a result its right gradient.
- saved.py copies a saved tensor before the user modifies it.
- watch.py flushes before code that could change memory without the tape seeing it.
- replay.py makes a checkpoint's recomputation repeat forward's rewrites.

narrowing.py adds the casts that autocast would make for a product to the bundle of a norm.
lessons.py remembers what one call found out, so that the next ones do less work.
"""
