"""Users' own kernels and passes."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import Tensor

import aicomp
from aicomp.dialects import graph
from aicomp.passes.graph.rewrite import pattern, rewrite

SOURCE = """
#include <ATen/dlpack.h>
static int64_t count(const DLTensor *x) { return x->ndim ? x->shape[0] * x->strides[0] : 1; }
#define AT(x, i) ((float *)x->data)[i]

int ramp(DLTensor *x, DLTensor *bias, double scale, int64_t start, int64_t flip, DLTensor *y, DLTensor *total) {
    if (scale < 0 || x->dtype.code != kDLFloat || x->dtype.bits != 32 || x->device.device_type != kDLCPU) return 7;
    AT(total, 0) = 0;
    for (int64_t i = 0; i < count(x); i++) {
        AT(y, i) = (flip ? -1 : 1) * AT(x, i) * scale + start + i + (bias ? AT(bias, 0) : 0);
        AT(total, 0) += AT(x, i);
    }
    return 0;
}

int fill(DLTensor *x, DLTensor *y, int64_t thread, int64_t threads) {
    for (int64_t i = thread; i < count(x); i += threads) AT(y, i) = AT(x, i) + FILL;
    return 0;
}
"""


@torch.library.custom_op("extending::ramp", mutates_args=())
def ramp(x: Tensor, bias: Tensor | None, scale: float, start: int, flip: bool = False) -> tuple[Tensor, Tensor]:
    y = (-x if flip else x) * scale + start + torch.arange(x.numel()).view(x.shape) + (0 if bias is None else bias[0])
    return torch.empty_like(x).copy_(y), x.sum()


ramp.register_fake(lambda x, bias, scale, start, flip=False: (torch.empty_like(x), x.new_empty(())))


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    """Two builds, whose functions have the same names."""
    folder, headers = tmp_path_factory.mktemp("kernels"), Path(torch.__file__).with_name("include")
    for fill in (1, 2):
        command = ["cc", "-shared", "-fPIC", "-I", headers, f"-DFILL={fill}", "-o", folder / f"{fill}.so", "-xc", "-"]
        subprocess.run(command, input=SOURCE, text=True, check=True)
    return [ctypes.CDLL(folder / f"{fill}.so") for fill in (1, 2)]


@pytest.fixture
def with_ramp(libraries):
    with aicomp.register_kernel(ramp, libraries[0].ramp), torch.no_grad():
        yield


def twice(x):
    y, total = ramp(x, None, 2, x.shape[0])
    return y, ramp(y.relu().T, x[0], 0.5, 3, flip=True)[0] + total, x * 2


def test_a_kernel_gets_dense_tensors_numbers_and_sizes(with_ramp):
    fast = aicomp.compile(twice, fallback=False)
    for x in (torch.randn(3, 5), torch.randn(4, 7), torch.randn(9, 2), torch.randn(6, 5).T):
        torch.testing.assert_close(fast(x), twice(x))
    assert sum("extending.ramp" in kernel.operations for kernel in aicomp.explain(fast).kernels) >= 2


def test_a_kernel_inside_a_branch_and_before_an_update(with_ramp):
    def branch(x):
        return torch.cond(x.sum() > 0, lambda x: ramp(x, None, 2.0, 1)[0], torch.neg, (x,))

    aicomp.check(aicomp.compile(branch, fallback=False), torch.rand(3, 5))
    aicomp.check(aicomp.compile(lambda x: x.add_(ramp(x, x[0], 2.0, 1)[0]), fallback=False), torch.rand(30, 50))


def test_other_types_run_as_before_and_a_failure_is_an_error(with_ramp):
    fast, x = aicomp.compile(twice), torch.randn(3, 5, dtype=torch.float64)
    torch.testing.assert_close(fast(x), twice(x))
    assert "its kernel takes CPU tensors of torch.float32" in aicomp.explain(fast).fallbacks[0].reason
    with pytest.raises(RuntimeError, match="register_kernel returned a failure"):
        aicomp.compile(lambda x: ramp(x, None, -1.0, 0))(torch.ones(3))


def test_a_saved_model_is_given_the_library(with_ramp, libraries, tmp_path):
    fast, x = aicomp.compile(twice), torch.linspace(-1, 9, 15).view(3, 5)  # No result is near zero.
    fast(x)
    aicomp.save(fast, tmp_path / "m")
    np.testing.assert_allclose(aicomp.load(tmp_path / "m", libraries=libraries)(x)[1], twice(x)[1], rtol=1e-5)
    with pytest.raises(aicomp.LoadError, match=r"calls the function ramp.*libraries="):
        aicomp.load(tmp_path / "m")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("has_break", [False, True])
def test_no_cache_outlives_a_registration(libraries, has_break):
    def model(x):
        if has_break:
            torch._dynamo.graph_break()
        return x.cos()

    x = torch.zeros(100)
    assert aicomp.compile(model)(x).eq(1).all()
    for number, library in enumerate(libraries, 1):
        with aicomp.register_kernel(torch.ops.aten.cos, library.fill, parallel=True):
            assert aicomp.compile(model)(x + 10).eq(10 + number).all()
            assert aicomp.compile(model)(x.double()).eq(1).all()
    for replacement, value in (("sin", 0), ("exp", np.e**0)):
        rule = pattern("unary")(lambda op, fn=replacement: graph.unary(op.input, fn) if op["fn"] == "cos" else None)
        with aicomp.register_pass(lambda module, rule=rule: rewrite(module, [rule]), before="simplify"):
            assert aicomp.compile(model)(x).eq(value).all()
    torch.testing.assert_close(aicomp.compile(model)(x + 2), model(x + 2))


def test_check_names_a_wrong_kernel(libraries):
    def model(x):
        hidden = (x @ x).softmax(-1).cos()
        return (hidden @ x).sum(0)

    with aicomp.register_kernel(torch.ops.aten.cos, libraries[0].fill, parallel=True):
        with pytest.raises(aicomp.MismatchError, match=r"result of aten.cos.default at .*test_extending.py") as caught:
            aicomp.check(aicomp.compile(model), torch.randn(20, 20))
        assert caught.value.kernel.operations == ("aten.cos",)


def test_a_pass_that_breaks_the_module_is_named():
    def drop_return(module):
        module.regions[0].blocks[0].operations[0].entry_block.operations[-1].erase()

    with aicomp.register_pass(drop_return), pytest.raises(Exception, match="in the pass drop-return"):
        aicomp.lower(torch.cos, (torch.ones(3),))


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda f: aicomp.register_kernel(torch.cos, f), "one overload of an operator"),
        (lambda f: aicomp.register_kernel(ramp, print), "a ctypes function"),
        (lambda f: aicomp.register_kernel(ramp, f, dtypes=torch.float32), "dtypes must list"),
        (lambda f: aicomp.register_kernel(torch.ops.aten.cos_, f), "writes to an argument"),
        (lambda f: aicomp.register_kernel(torch.ops.aten.linear, f), "by other operators"),
        (lambda f: aicomp.register_kernel(torch.ops.aten.flip, f), "its argument dims"),
        (lambda f: aicomp.register_pass(print, after="nothing"), "no pass or stage named 'nothing'.*simplify"),
    ],
)
def test_bad_registrations(libraries, register, message):
    with pytest.raises((TypeError, ValueError), match=message):
        register(libraries[0].fill)
