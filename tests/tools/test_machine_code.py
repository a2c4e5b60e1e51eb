"""The search for ptxas's fault, on lines that cuobjdump has printed."""

import pytest

search = pytest.importorskip("scripts.check_machine_code", reason="copied away from scripts/")

SOUND = "/*3c30*/ @P0 LDGSTS.E.BYPASS.128 [R21+UR5], desc[UR10][R11.64] ; /* 0x000000000a157fae */"
FAULTY = "/*3ce0*/ LDGSTS.E.BYPASS.128 [R47+UR0], desc[UR1][R16.64] ; /* 0x000000000a177fae */"


def listing(architecture, **kernels):
    lines = [f"\tcode for {architecture}"]
    for name, instruction in kernels.items():
        lines += [f"\t\tFunction : {name}", f"        {instruction}"]
    return lines


def test_even_descriptor_registers_pass():
    assert "none of 2 " in search.check(listing("sm_90", first=SOUND, second=SOUND))


@pytest.mark.parametrize("register", ["UR1", "UR23"])
def test_an_odd_descriptor_register_is_reported_with_its_kernel(register):
    lines = listing("sm_90", first=SOUND, second=FAULTY.replace("UR1", register), third=SOUND)
    with pytest.raises(SystemExit, match=rf"1 of 3 .*\n  second: LDGSTS.*desc\[{register}\]"):
        search.check(lines)


@pytest.mark.parametrize("lines", [[], listing("sm_80", first=SOUND)], ids=["empty", "sm_80"])
def test_a_binary_with_nothing_to_search_does_not_pass(lines):
    with pytest.raises(SystemExit, match="built for sm_90"):
        search.check(lines)
