import pytest

from compiler import random_graphs

# These compile quickly. A seed also picks the target, and a multiple of 4 changes its sizes from call to call.
SEEDS = (1, 2, 3, 4, 6, 7, 9, 10, 11, 13, 14, 15)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", SEEDS)
def test_optimised(seed):
    random_graphs.check(seed)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sampled(8)
def test_unoptimised(seed):
    random_graphs.check_unoptimised(seed)
