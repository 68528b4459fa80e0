import copy
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves

import aicomp
from aicomp.frontend import codegen
from aicomp.frontend.dispatch import Dispatcher


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test has an empty cache and runs without gradients, and falling back as a whole is an error."""
    monkeypatch.setenv("AICOMP_CACHE_DIR", str(tmp_path / "cache folder"))
    torch.manual_seed(0)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error", aicomp.FallbackWarning)
        yield


@pytest.fixture
def with_gradients(_isolated):
    with torch.enable_grad():
        yield


@pytest.fixture
def same():
    def check(actual, expected):
        torch.testing.assert_close(actual, expected, equal_nan=True, rtol=1e-4, atol=1e-4)

    return check


@pytest.fixture
def agree(same):
    """Calls a model and its compiled copy on `make()`, twice, and compares all that a caller can see."""

    def layout(tree):
        tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.numel()]
        memory = [tensor.untyped_storage().data_ptr() for tensor in tensors]
        strides = [[step for size, step in zip(t.shape, t.stride(), strict=True) if size > 1] for t in tensors]
        return [memory.index(address) for address in memory], strides

    def check(model, make, fallback=False):
        fast = aicomp.compile(copy.deepcopy(model), fallback=fallback)
        for seed in range(2):
            results = []
            for function in (fast, model):
                torch.manual_seed(seed)
                args = make()
                state = function.state_dict() if isinstance(function, torch.nn.Module) else {}
                results.append((function(*args), args, state))
            same(*results)
            assert layout(results[0]) == layout(results[1])
        return fast

    return check


def _counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (calls.append(None), original(*args))[1])
    return calls


@pytest.fixture
def cold_calls(monkeypatch):
    """Grows by one for each call that leaves the warm path."""
    return _counted(monkeypatch, Dispatcher, "run")


@pytest.fixture
def code_requests(monkeypatch):
    """Grows by one for each program that is generated or looked up."""
    return _counted(monkeypatch, codegen, "generate")
