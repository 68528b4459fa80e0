"""What a training step saves, and when it lets go."""

import copy
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import aicomp
from aicomp.frontend.training import pieces
from aicomp.frontend.training.arena import LEAST, Arena

pytestmark = pytest.mark.usefixtures("with_gradients")


def saved_by(model, x):
    """The result, and the tensors that were made for its backward."""
    result, given = model(x), {tensor.data_ptr() for tensor in (x, *model.parameters())}
    return result, [tensor for tensor in result.grad_fn.saved_tensors if tensor.data_ptr() not in given]


def test_cheap_values_are_computed_again_and_costly_ones_saved():
    class Model(nn.Linear):
        def forward(self, x):
            return (super().forward(x) * 2 + 1).relu().square().sum()

    model, x = aicomp.compile(Model(256, 64), fallback=False), torch.randn(32, 256)
    assert [tensor.shape for tensor in saved_by(model, x)[1]] == [(32, 64)]
    model, x = aicomp.compile(Model(2, 64), fallback=False), torch.randn(32, 2)
    assert saved_by(model, x)[1] == []


@pytest.mark.slow
def test_backward_in_pieces_frees_images_as_it_goes(same, monkeypatch):
    monkeypatch.setattr(pieces, "_SLACK_BYTES", 0)
    blocks = [nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(3)]
    model, x = nn.Sequential(*blocks), torch.randn(4, 32, 8, 8)
    fast = aicomp.compile(copy.deepcopy(model), fallback=False)
    result, saved = saved_by(fast, x)
    images = [tensor for tensor in saved if tensor.numel() == x.numel()]
    assert len(images) == 3  # Only the convolutions' results.
    assert all(image.is_contiguous(memory_format=torch.channels_last) for image in images)
    last = weakref.ref(images[-1].untyped_storage())
    del saved, images

    alive, address = [], torch.Tensor.data_ptr
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "data_ptr", lambda tensor: (alive.append(last() is not None), address(tensor))[1])
        result.backward(gradient := torch.randn_like(result))
    assert alive[0] and not alive[-1]
    model(x).backward(gradient)
    same(*[[weight.grad for weight in each.parameters()] for each in (fast, model)])


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 6), st.integers(0, 7)), max_size=30))
def test_arena_never_lends_memory_twice(requests):
    arena, held = Arena(16 * LEAST), {}
    for number, (size, place) in enumerate(requests):
        held[place] = number, arena.allocate((size, LEAST // 4), (LEAST // 4, 1), torch.int32).fill_(number)[1:]
        assert all((view == expected).all() for expected, view in held.values())
    held.clear()
    assert arena.lend(15 * LEAST) is not None  # All that was given back is one range again.


def test_tensor_outlives_its_arena():
    tensor = Arena(4 * LEAST).allocate((LEAST,), (1,), torch.int8)
    assert tensor.fill_(1).sum() == LEAST
