"""Object files, through their C headers."""

import subprocess

import pytest
import torch
from torch import nn

import aicomp

PROGRAM = r"""
#include <stdio.h>
#include "2 models*.h"
#include "other.h"

int main(void) {
    model_2_models_session session = model_2_models_open(2);
    int64_t ids[] = {1, 2, 0, 2, 1, 9}, shape[2];
    float out[16], steps[] = {5}, three[] = {-1, 2, 3};
    int size = model_2_models_out0_size(5, shape);
    printf("%d %d", size, (int)shape[0]);
    for (int count = 1; count <= 6; count++) printf(" %d", model_2_models_run(&session, count, ids, steps, out));
    model_2_models_run(&session, 5, ids, steps, out);
    other_session second = other_open(1);
    other_run(&second, three, out + 10);
    printf(" %g %g %g %g", out[0], out[3], steps[0], out[10]);
    model_2_models_close(&session);
    other_close(&second);
}
"""


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(6.0).reshape(3, 2))

    def forward(self, ids, steps):
        steps += 1
        return self.table.add_(1)[ids][::2]


@torch.no_grad()
def test_two_models_in_one_program_with_sizes_state_and_errors(tmp_path):
    fast, other = aicomp.compile(Counter().eval()), aicomp.compile(lambda x: x.abs())
    for count in (3, 5):
        fast(torch.zeros(count, dtype=torch.int64), torch.zeros(1))
    other(torch.ones(3))
    aicomp.save(fast, tmp_path / "2 models*.o")
    aicomp.save(other, tmp_path / "other.o")
    (tmp_path / "main.c").write_text(PROGRAM)
    subprocess.run(["cc", "main.c", "2 models*.o", "other.o", "-lm", "-pthread"], cwd=tmp_path, check=True)
    size, rows, *statuses, first, fourth, steps, absolute = subprocess.check_output([tmp_path / "a.out"]).split()
    assert (int(size), int(rows)) == (6, 3)
    assert [*map(int, statuses[:1] + statuses[2:])] == [-1, 0, 0, 0, 1]  # No code for one row; an index of 9.
    calls = statuses.count(b"0") + 1
    assert [*map(float, (first, fourth, steps, absolute))] == [4 + calls, 3 + calls, 5 + calls, 1]


@torch.no_grad()
def test_calls_of_different_types_are_refused(tmp_path):
    fast = aicomp.compile(lambda x: x + 1)
    fast(torch.ones(3))
    fast(torch.ones(3).double())
    with pytest.raises(aicomp.UnsupportedError, match="differ in more than their sizes"):
        aicomp.save(fast, tmp_path / "m.o")
    aicomp.save(fast, tmp_path / "m", target="cpu:neoverse-n1")
    with pytest.raises(aicomp.LoadError, match="holds code for"):
        aicomp.load(tmp_path / "m")


@torch.no_grad()
def test_a_call_that_fails_the_test_of_winograds_algorithm_runs_again(tmp_path):
    layer, x = nn.Conv1d(64, 64, 7, bias=False), torch.ones(1, 64, 400)
    fast = aicomp.compile(layer.eval(), winograd=True)
    fast(x)
    aicomp.save(fast, tmp_path / "m.o")
    (tmp_path / "main.c").write_text(r"""
        #include <stdio.h>
        #include "m.h"

        int main(void) {
            static float x[64 * 400], y[64 * 394];
            for (int n = 0; n < 64 * 400; n++) x[n] = n % 400 < 201 ? 1 : 1e9;
            m_session session = m_open(1);
            int status = m_run(&session, x, y);
            printf("%d %.9g", status, y[194]);
            m_close(&session);
        }
    """)
    subprocess.run(["cc", "main.c", "m.o", "-lm", "-pthread"], cwd=tmp_path, check=True)
    status, last = map(float, subprocess.check_output([tmp_path / "a.out"]).split())
    assert (status, last) == (0, pytest.approx(float(layer(x)[0, 0, 194]), abs=1e-5))
