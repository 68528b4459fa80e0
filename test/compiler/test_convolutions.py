"""Each algorithm for a convolution, asked for by a schedule."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import aicomp


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(5, 19, 3, 2, 1), nn.Conv2d(19, 19, (2, 3), padding="same", dilation=2)
        self.deep = nn.Conv3d(1, 3, 2)

    def forward(self, x):
        skip = self.first(x).relu()
        y = self.second(skip) + skip
        return y, F.max_pool2d(y, 2), self.deep(x[:, None])


def schedule_for(algorithm, model, x):
    text = aicomp.lower(model, (x,), stage="fused", schedule={})
    return dict.fromkeys(re.findall(rf'"(algorithm [^"]+)" = \[[^\]]*"{algorithm}"', text), algorithm)


@pytest.mark.parametrize("algorithm", ["indirect", "im2col"])
def test_matches_eager(algorithm):
    model, x = Block(), torch.randn(3, 5, 21, 13)
    schedule = schedule_for(algorithm, model, x)
    assert len(schedule) == 3
    torch.testing.assert_close(aicomp.compile(model, fallback=False, schedule=schedule)(x), model(x))


def test_im2col_never_holds_the_whole_matrix():
    model, x = nn.Conv2d(8, 4, 5), torch.randn(1, 8, 204, 204)
    fast = aicomp.compile(model, fallback=False, schedule=schedule_for("im2col", model, x))
    torch.testing.assert_close(fast(x), model(x))
    assert 0 < aicomp.explain(fast).workspace_bytes < 8 * 25 * 200 * 200 * 4 / 10
