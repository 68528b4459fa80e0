import pytest
import torch
import torch.nn.functional as F
from torch import nn

import aicomp
from aicomp.passes.gpu import product_cost

bfloat16 = torch.bfloat16
CHIPS = ["sm_90a", "sm_80"]
TF32 = 2**-11


def randn(*shape, dtype=bfloat16):
    return torch.randn(shape).to(dtype)


def generator(chip):
    return "warpgroup_product" if chip == "sm_90a" else "warp_product"


class Residual(nn.Linear):
    def forward(self, x, y):
        return F.gelu(super().forward(x)) + y


@pytest.mark.sampled(2)
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(("rows", "columns", "depth"), [(16, 64, 64), (77, 101, 200), (130, 96, 520)])
def test_linear_with_an_epilogue(matches, chip, rows, columns, depth):
    (schedule,) = matches(Residual(depth, columns).to(bfloat16), (randn(rows, depth), randn(rows, columns)), chip=chip)
    assert schedule.startswith(generator(chip))


@pytest.mark.parametrize(
    "wanted",
    [
        {"rows": 64, "columns": 16, "splits": 1},
        {"rows": 64, "columns": 64, "splits": 8},
        {"rows": 128, "columns": 128, "splits": 2},
        {"rows": 128, "columns": 256, "blocks": 2},
        {"rows": 256, "columns": 64, "blocks": 2},
        {"rows": 128, "columns": 96, "alternate": True, "blocks": 2},
        {"rows": 64, "columns": 64, "residents": 2, "alternate": True},
    ],
    ids=str,
)
@pytest.mark.sampled(6)
def test_each_kind_of_warpgroup_schedule(matches, monkeypatch, wanted):
    def cycles(kernel, parts, schedule, target):
        return any(getattr(schedule, name) != value for name, value in wanted.items())

    monkeypatch.setattr(product_cost, "_cycles", cycles)
    rows, depth, count = (70, 1096, 132) if "splits" in wanted else (330, 328, 2)
    model, inputs = Residual(depth, 160).to(bfloat16), (randn(rows, depth), randn(rows, 160))
    (schedule,) = matches(model, inputs, multiprocessors=count)
    assert {f"{name}={value}" for name, value in wanted.items()} <= set(schedule.split())


@pytest.mark.parametrize("chip", CHIPS)
def test_transposed_and_batched_factors(matches, chip):
    x, y = randn(2, 3, 72, 40, dtype=torch.float16), randn(2, 3, 40, 88, dtype=torch.float16)
    schedules = matches(lambda x, y: (x @ y, y.mT @ y, x @ x.mT, x[0, ..., 8:] @ y[0, :, 8:]), (x, y), chip=chip)
    assert all(schedule.startswith(generator(chip)) for schedule in schedules)


def test_unaligned_factors(matches):
    matches(lambda x, y: x[:, 1:] @ y, (randn(33, 38), randn(37, 19)))
    matches(nn.Linear(37, 50).to(bfloat16), (randn(20, 37),))


@pytest.mark.parametrize("chip", CHIPS)
def test_products_of_one_input_share_a_kernel(matches, chip):
    class Projections(nn.ModuleList):
        def forward(self, x):
            return [layer(x) for layer in self]

    model = Projections([nn.Linear(96, columns) for columns in (96, 32, 40)]).to(bfloat16)
    assert len(matches(model, (randn(2, 40, 96),), chip=chip, multiprocessors=2)) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_full_precision_is_the_default(matches, dtype):
    (schedule,) = matches(Residual(200, 72).to(dtype), (randn(50, 200, dtype=dtype), randn(50, 72, dtype=dtype)))
    assert "tensor_cores" not in schedule


@pytest.mark.parametrize("chip", CHIPS)
def test_tf32_where_it_is_allowed(matches, chip):
    model = nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.Flatten(), nn.Linear(32 * 25, 16))
    schedules = matches(model, (torch.randn(4, 16, 5, 5),), chip=chip, tf32=("conv",), rounding=TF32)
    is_rounded = ["tensor_cores" in each or "warpgroup" in each for each in schedules if "product" in each]
    assert is_rounded == [True, False]


def test_matrix_times_vector(matches):
    assert matches(nn.Linear(256, 100).to(bfloat16), (randn(1, 256),))[0].startswith("rows")
    matches(lambda x, y: x @ y, (randn(300), randn(300, 24)))


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(64, 64, 3, padding=1), (2, 64, 9, 7)),
        (nn.Conv2d(72, 24, (3, 2), stride=2, padding=(2, 0), dilation=(2, 1)), (3, 72, 11, 12)),
        (nn.Conv2d(32, 64, 1, stride=2), (1, 32, 14, 14)),
        (nn.Conv1d(16, 32, 5, padding=2), (2, 16, 50)),
        (nn.Conv3d(8, 16, 3, padding=1), (1, 8, 4, 5, 6)),
    ],
    ids=str,
)
@pytest.mark.sampled(3)
def test_convolution(matches, chip, layer, shape):
    schedules = matches(nn.Sequential(layer, nn.ReLU()).to(bfloat16), (randn(*shape),), chip=chip)
    assert schedules[-1].startswith(generator(chip))


def test_a_pictures_patches_keep_full_precision(matches):
    matches(nn.Conv2d(3, 32, 16, 16), (torch.randn(1, 3, 32, 64),), tf32=("conv",), rounding=2**-19)


def test_stem_and_blocks_stay_channels_last(matches):
    layers = [nn.Conv2d(3, 32, 7, 2, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(32, 16, 1)]
    model = nn.Sequential(*layers, nn.Conv2d(16, 16, 3, padding=1), nn.AdaptiveAvgPool2d(1)).eval().to(bfloat16)
    assert len(matches(model, (randn(2, 3, 30, 30),), trust_addresses=True)) == 5
    assert len(matches(model, (randn(2, 3, 30, 30),))) == 7  # Two of them pack filters.


def test_grouped_and_transposed_convolution(matches):
    model = nn.Sequential(nn.Conv2d(32, 48, 3, padding=1, groups=2), nn.ConvTranspose2d(48, 8, 4, 2, 1))
    matches(model.to(bfloat16), (randn(2, 32, 6, 6),))


@pytest.mark.parametrize("chip", CHIPS)
def test_sizes_that_change(matches, chip):
    calls = [(randn(2, rows, 128), randn(2, rows, 64)) for rows in (70, 150, 3, 300)]
    matches(Residual(128, 64).to(bfloat16), *calls, chip=chip, multiprocessors=2)


def test_a_batch_norm_needs_no_launch_although_nothing_is_prepared(matches):
    model, x = nn.Sequential(nn.Conv2d(16, 32, 1), nn.BatchNorm2d(32)).eval().to(bfloat16), randn(2, 16, 1, 1)
    model[1].running_var.uniform_(0.5, 2)
    model[1].running_mean.normal_()
    assert len(matches(model, (x,))) == 1


def test_filters_are_packed_ahead_only_if_addresses_are_trusted():
    layer, x = nn.Conv2d(16, 32, 3).to(bfloat16), randn(2, 16, 8, 8)
    assert "aicomp.prepared" not in aicomp.lower(layer, (x,), "cuda")
    assert "aicomp.prepared" in aicomp.lower(layer, (x,), "cuda", trust_addresses=True)
