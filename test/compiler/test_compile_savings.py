"""What makes a compilation quicker leaves its result alone: several object files, and nests that are read once."""

import pytest
import torch
from mlir import ir
from torch import nn

import aicomp
from aicomp.dialects.function import functions, operations
from aicomp.passes.cpu import pieces


@pytest.fixture
def _small_pieces(monkeypatch, tmp_path):
    monkeypatch.setenv("AICOMP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(pieces, "PIECE_OPERATIONS", 1)


@pytest.mark.usefixtures("_small_pieces")
def test_a_model_in_several_object_files_runs_and_is_saved_whole(tmp_path):
    def model(x):
        return layers(x), x.sum(0).sin(), x.t().cumsum(1)

    layers, x = nn.Sequential(nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 256)).eval(), torch.randn(300, 256)
    fast = aicomp.compile(model, fallback=False)
    for rows in (200, 300, 5):  # With so few, the threads meet inside a task.
        torch.testing.assert_close(fast(x[:rows]), model(x[:rows]), rtol=1e-4, atol=1e-4)
        assert aicomp.explain(fast).parts[0].program.more_code
    aicomp.save(fast, tmp_path / "model.aicomp")
    actual = aicomp.load(tmp_path / "model.aicomp")(x[:7].numpy())
    torch.testing.assert_close([*map(torch.as_tensor, actual)], [*model(x[:7])], rtol=1e-4, atol=1e-4)


def test_a_users_pass_may_edit_one_of_two_equal_nests():
    def first_sum_subtracts(module):
        generic = next(op for op in operations(functions(module)[0].entry_block) if op.name == "linalg.generic")
        old = next(op for op in operations(generic.regions[0].blocks[0]) if op.name == "arith.addf")
        new = ir.Operation.create("arith.subf", [old.result.type], list(old.operands), ip=ir.InsertionPoint(old))
        old.result.replace_all_uses_with(new.result)
        old.erase()

    a, b, c, d = (torch.randn(5) for _ in range(4))
    with aicomp.register_pass(first_sum_subtracts, after="fuse-elementwise"):
        actual = aicomp.compile(lambda a, b, c, d: (a + b, c + d), fallback=False)(a, b, c, d)
    torch.testing.assert_close(actual, (a - b, c + d))
