"""The tables that C++ and Python both hold are equal."""

from fusednorm._op.combinations import COMBINATIONS
from fusednorm._op.signature import OPERANDS, Call


def test_the_options_have_the_same_defaults(extension):
    defaults = {name: value for name, value in Call._field_defaults.items() if name not in OPERANDS}
    assert extension.default_options() == defaults


def test_the_same_stages_combine(extension):
    native = [(extent, set(words.split())) for extent, words in extension.combinations()]
    assert native == COMBINATIONS
