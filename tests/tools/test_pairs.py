"""The helper that stands in for full products of test parameters."""

import itertools

import pytest
import torch

from tests.support.calls import FUSIONS
from tests.support.families import families_of, in_every_family
from tests.support.pairs import covering_pairs, readable


def pairs_in(cases):
    return {pair for case in cases for pair in itertools.combinations(enumerate(case), 2)}


@pytest.mark.parametrize("sizes", [(2, 3), (1, 5, 2), (2, 19, 5), (3, 3, 3, 3), (2, 6, 2, 7, 3)])
def test_few_cases_hold_every_pair_that_the_product_does(sizes):
    parameters = [range(size) for size in sizes]
    cases = covering_pairs(*parameters)
    assert pairs_in(cases) == pairs_in(itertools.product(*parameters))
    *_, second_longest, longest = sorted(sizes)
    assert len(cases) <= 1.5 * longest * second_longest


def test_each_fusion_keeps_its_own_families_beside_further_parameters():
    cases = [(*case, letter) for case, letter in in_every_family(letter="abc").args[1]]
    product = [(f, family, c) for f in FUSIONS for family in families_of(f) for c in "abc"]
    assert pairs_in(cases) == pairs_in(product)


def test_an_id_shows_the_values():
    assert readable(((2, 48), torch.bfloat16, None)) == "2x48-bfloat16-None"
