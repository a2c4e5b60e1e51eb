"""Evidence that a call was replayed: which of fusednorm's Python functions it ran."""

import contextlib
import sys
from pathlib import Path

import fusednorm

_PACKAGE = str(Path(fusednorm.__file__).parent)


@contextlib.contextmanager
def our_frames():
    """Yields a list that names each function of the package that this thread calls in the block."""
    names = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(_PACKAGE):
            names.append(frame.f_code.co_name)

    previous = sys.getprofile()
    sys.setprofile(note)
    try:
        yield names
    finally:
        sys.setprofile(previous)


@contextlib.contextmanager
def must_replay():
    """Fails if the block runs any Python of ours but the wrapper that enters the extension."""
    with our_frames() as names:
        yield
    assert set(names) == {"replay"}
