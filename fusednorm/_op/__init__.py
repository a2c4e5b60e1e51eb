"""The one operation that every public function is a call of, and who runs it."""

from . import compiler, library

library.on_compile.append(compiler.prepare)
