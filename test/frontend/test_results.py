"""A large result may take the storage of one that was dropped, and of no other."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import aicomp
from aicomp.frontend.devices import LARGE_BYTES


def spread(value):
    return value + torch.zeros(LARGE_BYTES // 4)


def test_dropped_results_are_reused_until_the_model_goes():
    fast = aicomp.compile(lambda value: spread(value), fallback=False)
    storage = StorageWeakRef(fast(torch.tensor(1.0)).untyped_storage())
    result = fast(torch.tensor(2.0))
    assert StorageWeakRef(result.untyped_storage()) == storage
    assert result.eq(2).all()
    del result, fast
    gc.collect()
    assert storage.expired()


@pytest.mark.parametrize(
    ("hold", "read"),
    [
        (lambda result: result[5:], lambda view: view),
        (torch.Tensor.numpy, torch.from_numpy),
        (torch.Tensor.untyped_storage, lambda storage: torch.empty(0).set_(storage)),
        (torch.to_dlpack, torch.from_dlpack),
        (torch._lazy_clone, lambda clone: clone),
    ],
)
def test_whatever_holds_a_result_keeps_it(hold, read):
    fast = aicomp.compile(spread, fallback=False)
    held = hold(fast(torch.tensor(1.0)))
    for value in range(2, 8):
        assert fast(torch.tensor(float(value))).eq(value).all()
    assert read(held).eq(1).all()
