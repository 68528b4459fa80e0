"""Aliasing, mutation, strides, random numbers and modes are as in eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import aicomp


def pair():
    return torch.randn(4, 4), torch.randn(4, 4)


def write_to_slices(x, y):
    out = x * 2
    row = out[1]
    out[:, 1:3] += y[:, :2]
    out.t()[0] = 7
    out.view(2, 8)[1].neg_()
    return out, row


def write_to_input_and_return_views(x, y):
    top = x[:2]
    x[1].add_(y[0])
    return x, top, x.t(), top * 2


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)
    return old


def rearrange_in_place(x, y):
    x.copy_(x.t() + 1)
    y.sub_(y.flip(1))
    return x.sum(0) + y.amax(0)


def change_a_view_in_place(x, y):
    out = x + y
    before = out[0]
    out.unsqueeze_(0).transpose_(1, 2).mul_(3)
    return out, before


def write_to_chunks(x, y):
    out = x + 1
    left, right = out.chunk(2, dim=1)
    left.mul_(right)
    torch.add(out[1], y[0], out=out[0])
    return out.unbind(0)


def write_through_windows(x, y):
    out = (x + y).flatten()
    out.unfold(0, 2, 4).zero_()
    return out * 2


def narrow_in_place(x, y):
    half = x.half()
    half += y
    return half.float().round(), (x + 0).lt_(y)


def identities(x, y):
    results = x * 1.0, x + 0, x.clone(), x.contiguous(), F.dropout(x, 0.5, training=False), x.float()
    x.neg_()
    return results


def views_of_one_result(x, y):
    out = x @ y
    return out, out, out.t(), out[1], out[:1].expand(3, 4), (x + y).t(), (x - y)[::2], x @ y


def literals(x, y):
    table = torch.tensor([1.0, 2.0, 3.0, 4.0])
    table += x[0]
    return table, torch.tensor([5, 6])


@pytest.mark.parametrize(
    "function",
    [
        *(write_to_slices, write_to_input_and_return_views, swap, rearrange_in_place, change_a_view_in_place),
        *(write_to_chunks, narrow_in_place, identities, views_of_one_result, literals),
    ],
)
def test_writes_and_views(agree, function):
    agree(function, pair)


def test_write_through_a_view_with_no_inverse(agree):
    agree(write_through_windows, pair, fallback=True)


def write_then_read(x, y):
    x.mul_(2)
    return y + 1


@pytest.mark.parametrize("second", [lambda x: x, lambda x: x.t(), lambda x: x[1:]], ids=["same", "transposed", "slice"])
def test_written_input_shares_memory(same, second):
    fast = aicomp.compile(write_then_read, fallback=False)
    fast(torch.randn(4, 4), second(torch.randn(4, 4)))
    x = torch.randn(4, 4)
    expected = x.clone()
    same((fast(x, second(x)), x), (write_then_read(expected, second(expected)), expected))


def test_inputs_stop_being_one_object(same):
    def function(x, y):
        return x + 1 if x is y else x * y

    fast, (x, y) = aicomp.compile(function, fallback=False), pair()
    for args in [(x, y), (x, y), (x, x), (x, x), (x, y)]:
        same(fast(*args), function(*args))


def test_strides_and_offsets(same):
    def function(x):
        return x.tanh() + x.storage_offset(), x.as_strided((2, 2), (1, 1)) + 0

    fast, base = aicomp.compile(function), torch.randn(9, 12)
    for x in [base[:4, :4], base[1:5, 2:6], base[:4, :4].t(), base[:4, :8:2], base[:1, :4].expand(4, 4)]:
        same(fast(x), function(x))


def test_negated_view(same):
    x = torch.randn(5, dtype=torch.complex64)
    fast = aicomp.compile(lambda x: x + 1)
    same(fast(x.imag), x.imag + 1)
    same(fast(x.conj().imag), 1 - x.imag)


def test_channels_last_result(agree):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True)).eval()
    agree(model, lambda: (torch.randn(2, 3, 6, 6).contiguous(memory_format=torch.channels_last),))


def test_batch_norm_in_training_updates_its_statistics(agree):
    agree(nn.BatchNorm1d(4), lambda: (torch.randn(8, 4),))


def test_nearest_resize_picks_eagers_pixels(agree):
    agree(lambda x: F.interpolate(x, scale_factor=(1.2, 1.7)), lambda: (torch.randn(1, 2, 4, 5),))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("has_break", [False, True])
@pytest.mark.slow
def test_padding_in_pytorchs_own_encoder(same, has_break):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1, norm=nn.LayerNorm(8)).eval(), torch.randn(2, 3, 8)
    nn.init.normal_(model.norm.bias)

    def function(x, padding):
        if has_break:
            torch._dynamo.graph_break()
        return model(x, src_key_padding_mask=padding)

    fast = aicomp.compile(function, fallback=has_break)
    for rows in ([[0, 0, 0], [0, 1, 1]], [[0, 1, 0], [0, 0, 1]]):
        padding = torch.tensor(rows).bool()
        same(fast(x, padding), function(x, padding))
    assert aicomp.explain(fast).compilations <= 1


def test_random_numbers_follow_the_seed(agree):
    def function(x):
        torch.rand(3)  # Unused, but it moves the generator on.
        noise = torch.empty_like(x).uniform_()
        return F.dropout(x, 0.5) + torch.randn_like(x), noise * 2, torch.randint(9, (3,))

    fast, x = agree(function, lambda: (torch.ones(6, 5),), fallback=True), torch.ones(6, 5)
    assert not torch.equal(fast(x)[0], fast(x)[0])


def test_lazy_layers(agree):
    fast = agree(nn.Sequential(nn.LazyLinear(3), nn.Dropout(0.5)), lambda: (torch.randn(2, 4),), fallback=True)
    assert aicomp.explain(fast).kernels


def test_compiling_draws_no_random_numbers():
    x, state = torch.ones(3), torch.get_rng_state()
    aicomp.compile(lambda x: x + 1)(x)
    assert torch.equal(torch.get_rng_state(), state)


def test_autocast():
    layer = nn.Linear(8, 8)

    def function(x):
        with torch.autocast("cpu", enabled=False):
            exact = torch.linalg.matrix_exp(x) @ x
        return layer(x), exact

    fast, x = aicomp.compile(function), torch.randn(8, 8) / 4
    for enabled in (False, True, False):
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            (rounded, exact), expected = fast(x), function(x)
        torch.testing.assert_close(rounded, expected[0], rtol=2e-2, atol=2e-2)
        torch.testing.assert_close(exact, expected[1])


def test_inference_mode(same):
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.ReLU(inplace=True))
    fast = aicomp.compile(model, fallback=False)
    for is_inference in (True, False, True):
        with torch.inference_mode() if is_inference else torch.no_grad():
            x = torch.randn(1, 2, 3)
            same(result := fast(x), model(x))
            assert result.is_inference() == is_inference
    assert aicomp.explain(fast).compilations == 1


def test_default_dtype():
    fast, x = aicomp.compile(lambda x: x / 2, fallback=False), torch.arange(3)
    assert fast(x).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert fast(x).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("bad", [5, -1])
def test_index_out_of_range(same, bad):
    model, good = nn.Embedding(5, 4), torch.tensor([0, 4])
    fast = aicomp.compile(model, fallback=False)
    with pytest.raises(IndexError):
        fast(torch.tensor([1, bad]))
    same(fast(good), model(good))


def test_infinity_through_a_fast_convolution(same):
    model, x = nn.Conv2d(64, 64, 3, padding=1), torch.randn(1, 64, 28, 28)
    fast = aicomp.compile(model, fallback=False, winograd=True)
    for value in (0, torch.inf, 0):
        x[0, 3, 5, 5] = value
        same(fast(x), model(x))


def test_empty_results(agree):
    agree(lambda x: (x[:0] * 2, x.sum(), x[:, :0].sum(1)), lambda: (torch.randn(3, 4),))


def test_integer_division_by_zero():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        aicomp.compile(lambda a, b: a // b, fallback=False)(torch.tensor([1, 2]), torch.tensor([1, 0]))


@pytest.mark.parametrize("fallback", [True, False])
def test_the_models_own_errors_come_through(same, cold_calls, fallback):
    def function(x):
        if x.shape[0] == 2:
            raise KeyError("not two")
        return x @ torch.ones(3, 2)

    fast, x = aicomp.compile(function, fallback=fallback), torch.randn(3, 3)
    with pytest.raises(KeyError, match="not two"):
        fast(torch.randn(2, 3))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fast(torch.randn(3, 4))
    same(fast(x), function(x))
    cold_calls.clear()
    fast(x)
    assert not cold_calls


def test_transforms_see_pytorchs_operators(same):
    fast, x = aicomp.compile(lambda x: x.exp() * 2), torch.randn(3, 3)
    fast(x), fast(x[0])
    with pytest.warns(aicomp.FallbackWarning):
        same(torch.vmap(fast)(x), x.exp() * 2)
        with torch.autograd.forward_ad.dual_level():
            result = fast(torch.autograd.forward_ad.make_dual(x, torch.ones_like(x)))
            same(torch.autograd.forward_ad.unpack_dual(result).tangent, x.exp() * 2)


def test_default_device(same):
    fast, x = aicomp.compile(lambda x: (x + 1, torch.ones(2))), torch.randn(3)
    fast(x)
    with torch.device("cpu"):
        same(aicomp.compile(lambda x: x + torch.ones(3), fallback=False)(x), x + 1)
    with torch.device("meta"):
        result, made = fast(x)
    same(result, x + 1)
    assert made.is_meta
    assert fast(x)[1].is_cpu


def test_tensor_subclass():
    class Tagged(torch.Tensor):
        pass

    fast = aicomp.compile(lambda x: x + 1)
    fast(torch.ones(2))
    with pytest.warns(aicomp.FallbackWarning):
        result = fast(torch.ones(2).as_subclass(Tagged))
    assert type(result) is Tagged
    assert result.tolist() == [2, 2]


def test_evenly_spaced_integers(agree):
    agree(lambda x: x + torch.linspace(-2.5, 4.3, 50, dtype=torch.int32), lambda: (torch.ones(50),), fallback=True)
