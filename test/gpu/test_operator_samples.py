"""PyTorch's own operator samples on a real GPU, where other operators reach aicomp than on a CPU."""

import warnings
from argparse import Namespace

import pytest
import torch

if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)

from operators import sweep

OPERATORS = {op.full_name: op for op in sweep.op_db if op.full_name not in sweep.UNDEFINED}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_matches_eager(name, dtype, monkeypatch, record_property):
    if dtype not in OPERATORS[name].supported_dtypes("cuda"):
        pytest.skip("PyTorch has no such kernel")
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    monkeypatch.setattr(sweep.common_methods_invocations, "wrapper_set_seed", sweep.without_seed)
    warnings.simplefilter("ignore")
    options = Namespace(dtype=dtype, samples=6, shift=0, gradients=False, special=False, dynamic=False)
    kind, detail = sweep.judge(OPERATORS[name], options, "cuda")
    record_property(kind, detail)
    if kind == "skipped":
        pytest.skip(detail)
    assert kind not in ("wrong", "crashed"), detail
