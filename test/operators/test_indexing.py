"""Views, padding, and reading and writing by index."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import aicomp

quick = settings(max_examples=8, derandomize=True, deadline=None, database=None)
ends = st.none() | st.integers(-9, 9)


@pytest.mark.slow
@quick
@given(st.builds(slice, ends, ends, st.integers(1, 3)), st.integers(1, 8))
def test_reading_and_writing_any_slice(matches, part, size):
    def both(x):
        y = x.clone()
        y[:, part] = x[:, part].flip(1) * 2
        return x[:, part] + 1, y

    matches(both, *[(torch.randn(3, width),) for width in (size, size + 3, size + 11)], exact=True)


@pytest.mark.slow
def test_rearrangements(matches):
    def rearranged(x):
        views = x.unfold(3, 3, 2), x.diagonal(1, 2, 3), x.diagonal(-2, 3, 1), x[1, :, -1], x.mT.reshape(-1, 3)
        copies = x.roll((1, -2), (1, 3)), x.repeat(2, 1, 2, 1, 1), x.rot90(1, (2, 3)), x.tril(1), x.triu(-2)
        images = F.pixel_shuffle(x, 2), F.unfold(x, 2, padding=1), x.repeat_interleave(3, 1), x.diag_embed(1)
        return [view * 2 for view in views], copies, images, (x + 1).as_strided((3, 3), (2, 5), 4) * 2

    matches(rearranged, (torch.randn(2, 4, 5, 6),), (torch.randn(3, 4, 7, 9),), exact=True)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding_and_cropping(matches, mode):
    def padded(x):
        return F.pad(x, (2, 3, 0, 1), mode), F.pad(x, (-1, 2, 1, -2), mode), F.pad(x[0], (1, 1), mode)

    matches(padded, (torch.randn(2, 3, 5, 6),), (torch.randn(2, 3, 7, 19),), exact=True)


def test_any_number_but_zero_pads_bools_with_true(matches):
    matches(lambda x: (F.pad(x, (1, 2), value=2), F.pad(x, (1, 0), value=0.5)), (torch.zeros(3, dtype=torch.bool),))


def test_concatenation_skips_empty_tensors(matches):
    pasts = torch.empty(0), torch.empty(1, 2, 0, 4), torch.randn(1, 2, 5, 4), torch.randn(1, 2, 9, 4)
    matches(lambda past, new: torch.cat([past, new * 2], -2), *[(past, torch.randn(1, 2, 3, 4)) for past in pasts])


def test_advanced_indexing(matches):
    def picked(x, i, j):
        return x[i], x[:, i], x[i, j], x[i, :, j], x[:, i, j], x[..., j], x.take(i), x.index_select(1, j.abs().int())

    matches(picked, (torch.randn(4, 5, 6), torch.tensor([[0], [-1]]), torch.tensor([2, -3, 2])), exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_writing_by_index(matches, dtype):
    def written(x, i, j, v):
        apart, masked = x.clone(), x.clone()
        apart[i, :, j] = v
        masked[x > 0] = v[0, 0]
        sums = x.index_put((i, j), x[0, 0], accumulate=True), x.index_add(1, i.abs(), x[:, :3])
        return (
            apart,
            masked,
            sums,
            x.index_fill(2, j, 1),
            x.index_copy(0, i[:1], x[1:2]),
            x.masked_scatter(x > 0, ~(x > 1) * x),
        )

    x, v = torch.randint(-3, 3, (4, 5, 6)).to(dtype), torch.randint(-3, 3, (3, 5)).to(dtype)
    matches(written, (x, torch.tensor([0, -1, 0]), torch.tensor([2, -3, 4]), v))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("axis", [0, 1])
def test_scatter_with_repeated_indices(matches, axis):
    def scattered(x, index, source):
        reductions = [(name, keep) for name in ("sum", "prod", "mean", "amax", "amin") for keep in (True, False)]
        reduced = [x.scatter_reduce(axis, index, source, name, include_self=keep) for name, keep in reductions]
        return x.scatter(axis, index, source), x.scatter(axis, index, 2.0), reduced

    calls = [(torch.randn(n, n + 1), torch.randint(0, 4, (n - 1, n - 2)), torch.randn(n, n)) for n in (6, 37)]
    matches(scattered, *calls)


def test_scatter_into_a_result_with_other_strides(matches):
    x, index = torch.randn(300, 200).T, torch.randint(0, 200, (900,))
    matches(lambda x, index, rows: x.index_add(0, index, rows), (x, index, torch.randn(900, 300)))


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x, i: F.embedding(i, x), [5, -1]),
        (lambda x, i: x.gather(0, i[:, None]), [5, -1]),
        (lambda x, i: x[i], [5, -6]),
        (lambda x, i: x[i * 0, i], [5, -6]),  # The flat position would be inside the tensor.
        (lambda x, i: x.index_add(0, i, x[:2]), [5, -1]),
        (lambda x, i: x.scatter(1, i[None], 1.0), [5, -1, 1 << 40]),
        (lambda x, i: F.cross_entropy(x[:2], i), [5, -1]),
    ],
)
def test_an_index_out_of_range_raises(matches, function, bad):
    x, good = torch.randn(5, 5), torch.tensor([0, 4])
    fast = matches(function, (x, good))
    for index in bad:
        with pytest.raises((IndexError, RuntimeError)):
            fast(x, torch.tensor([1, index]))
    torch.testing.assert_close(fast(x, good), function(x, good))


def test_ranges_follow_the_size(matches):
    def ranges(x):
        n = x.shape[0]
        return (
            torch.arange(n),
            torch.arange(2 * n, 1, -3),
            torch.arange(0.5, n, 0.25),
            torch.eye(n) + x,
            x.new_full((n,), n),
        )

    matches(ranges, *[(torch.randn(size),) for size in (4, 7, 18)], exact=True)


def test_an_operator_with_no_kernel_is_named():
    with pytest.raises(aicomp.UnsupportedError, match=r"aten\.digamma.*test_indexing\.py"):
        aicomp.compile(lambda x: x.digamma(), fallback=False)(torch.ones(3))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_padding_from_within_at_sizes_that_change(matches, mode):
    def padded(x):
        return [F.pad(x, sides, mode) for sides in [(3, 0, 1, 2), (-1, 2, 2, -2), (0, -x.shape[-1] % 4, 0, 0)]]

    matches(padded, *[(torch.randn(2, *sizes),) for sizes in [(5, 9), (7, 21), (3, 4), (12, 16)]], exact=True)


@pytest.mark.slow
def test_roll_by_any_distance_at_sizes_that_change(matches):
    def rolled(x):
        return x.roll((3, -2), (0, 1)), x.roll(-7), x.roll(0, 1), x.roll((40, 1), (1, 1)), x.roll(x.shape[0] // 2, -1)

    matches(rolled, *[(torch.randn(sizes),) for sizes in [(5, 9), (7, 21), (3, 2), (2, 50)]], exact=True)
