"""Finds, compiles and loads the C++ extension.

A compiled extension works only with the torch that it was built against, and only on some GPUs. So
nothing is loaded at import. At the first call on a GPU, extension.py looks for the binary that was
built at installation, and checks its stamp: the record of the torch and the sources that it came
from. If that binary does not fit, jit.py compiles the shipped sources and caches the result. If
that fails too, the calls run in plain PyTorch, with one warning.

toolchain.py finds the compilers and chooses their flags, both for jit.py and for setup.py.
"""
