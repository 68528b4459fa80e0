"""Programs from torch.export, and .pt2 files."""

import pytest
import torch
from torch import nn

import aicomp


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.scale = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), torch.randn(8)

    def forward(self, x, *, y):
        return {"out": torch.cond(y.sum() > 0, torch.sin, torch.cos, (self.layers(x) * self.scale + y,))}


@pytest.fixture(scope="module")
def exported():
    model, rows = Model().eval(), {0: torch.export.Dim("rows", max=10)}
    inputs = (torch.randn(4, 8),), {"y": torch.randn(4, 8)}
    return model, torch.export.export(model, *inputs, dynamic_shapes={"x": rows, "y": rows})


def test_a_file_with_keywords_a_branch_and_a_bounded_size(exported, same, tmp_path):
    model, program = exported
    torch.export.save(program, tmp_path / "a model.pt2")
    fast = aicomp.compile(tmp_path / "a model.pt2", fallback=False)
    for rows, sign in ((4, 1), (5, -1), (9, 1)):
        x, y = torch.randn(rows, 8), sign * torch.rand(rows, 8)
        same(fast(x, y=y), model(x, y=y))
    assert aicomp.explain(fast).compilations == 2
    with pytest.raises((AssertionError, RuntimeError), match="<= 10"):
        fast(torch.randn(11, 8), y=torch.randn(11, 8))


def test_a_program_shares_its_weights(same):
    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    fast = aicomp.compile(program := torch.export.export(model, (x,)), fallback=False)
    fast(x)
    model.weight.mul_(2)
    same(fast(x), model(x))
    assert "graph.matmul" in aicomp.lower(program, (x,), stage="graph")


def test_bad_files(tmp_path):
    with pytest.raises(FileNotFoundError):
        aicomp.compile(tmp_path / "m.pt2")
    (tmp_path / "m.pt2").write_text("text")
    with pytest.raises(aicomp.CompileError, match=r"not a file that torch\.export\.save wrote"):
        aicomp.compile(tmp_path / "m.pt2")
