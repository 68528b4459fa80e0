import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves

import aicomp

TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 2e-5, torch.float64: 1e-11}


@pytest.fixture(autouse=True)
def _seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error", aicomp.FallbackWarning)
        yield


@pytest.fixture(scope="session")
def matches():
    """Compiles a function, with no fallback, and compares it with eager on each tuple of arguments."""

    def check(function, *calls, exact=False):
        fast = aicomp.compile(function, fallback=False)
        for arguments in calls:
            pairs = zip(tree_leaves(fast(*arguments)), tree_leaves(function(*arguments)), strict=True)
            for number, (actual, expected) in enumerate(pairs):
                if expected is None:
                    assert actual is None
                    continue
                limit = 0 if exact else TOLERANCES.get(expected.dtype, 0)
                describe = f"result {number}: {{}}".format
                torch.testing.assert_close(actual, expected, rtol=limit, atol=limit, equal_nan=True, msg=describe)
        return fast

    return check
