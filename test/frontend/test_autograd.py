"""Autograd sees the same paths through a compiled model as through the model itself."""

import copy
import gc
import math
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import aicomp

pytestmark = pytest.mark.usefixtures("with_gradients")


@pytest.fixture
def compare(same):
    """`use(model, x)` gives what to compare. In eval mode, the first backward differs from the later ones."""

    def check(model, use, **options):
        fast = aicomp.compile(copy.deepcopy(model), **options)
        for seed in range(3):
            seen = []
            for function in (fast, model):
                torch.manual_seed(seed)
                function.zero_grad()
                x = torch.randn(4 + seed, 6, requires_grad=True)
                result = use(function, x)
                seen.append((result, x.grad, [weight.grad for weight in function.parameters()], function.state_dict()))
            same(*seen)
        return fast

    return check


class Layers(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.norm, self.function = (
            nn.Linear(6, 6),
            nn.Linear(6, 6),
            nn.BatchNorm1d(6),
            function,
        )

    def forward(self, *args):
        return self.function(self, *args)


def heads(model, x):
    features = model.first(x).relu_()
    return features, features.sin().sum(1), model.second(x).sqrt(), (features.shape, features.argmax(1))


def only_the_second(model, x):
    model.second.weight.register_hook(lambda gradient: gradient * 2)  # It would fail on None.
    model(x)[1].sum().backward()


def gradient_of_features(model, x):
    features, scores, *_ = model(x)
    return torch.autograd.grad(scores.sum(), features)


def retained(model, x):
    features, scores, *_ = model(x)
    features.retain_grad()
    (features.sum() + scores.sum()).backward()
    return features.grad


def one_after_the_other(model, x):
    _, scores, roots, _ = model(x)
    scores.sum().backward()
    roots.sum().backward()


def jacobian(model, x):
    return torch.autograd.grad(model(x)[1], x, torch.eye(len(x)), is_grads_batched=True)


@pytest.mark.parametrize("is_training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("use", [only_the_second, gradient_of_features, retained, one_after_the_other, jacobian])
@pytest.mark.slow
def test_each_result_has_its_own_path(compare, use, is_training):
    assert aicomp.explain(compare(Layers(heads).train(is_training), use)).kernels


@pytest.mark.slow
def test_a_value_that_is_dropped_after_a_graph_break(compare):
    def choose(model, x):
        one, other = model.first(x), model.second(x).sqrt()
        return one if (one > 1e9).sum() + other.isinf().sum() == 0 else other

    compare(Layers(choose), lambda model, x: model(x).sum().backward())


@pytest.mark.slow
def test_branches_keep_modes_writes_and_random_numbers_in_order(compare):
    def mixed(model, x):
        y = model.first(x)
        early = y + 1
        y.mul_(2)
        with torch.autocast("cpu"):
            narrow = nn.functional.dropout(torch.mm(y.round(), torch.eye(6)))
            other = nn.functional.dropout(x)
        with torch.no_grad():
            constant = y * 3
        return early * constant, narrow, other + y.view(y.size())

    compare(Layers(mixed), lambda model, x: (results := model(x), (results[0] + results[2]).sum().backward())[0])


@pytest.mark.slow
def test_a_branch_reads_a_tensor_and_its_view_after_a_write(compare):
    def both(model, x):
        features = model.first(x).relu_()
        flat = features.flatten()
        return flat, model.second(features).sum() + flat.sum()

    compare(Layers(both), lambda model, x: model(x)[1].backward(), fallback=False)


def test_inputs_that_come_to_overlap(compare):
    def use(model, x):
        y = x * 1
        result = model(y[:3], y[1:4] if len(x) % 2 else (x * 1)[1:4])
        result.sum().backward()
        return result

    compare(Layers(lambda model, a, b: model.first(a.mul_(2) + b)), use)


def test_eval_mode_needs_nothing_of_its_inputs_that_eager_does_not(compare):
    def use(model, x):
        with torch.inference_mode():
            frozen = torch.randn(6)
        result = model(x, frozen, offset := torch.randn(6))
        offset.add_(1)
        result.sum().backward()

    compare(Layers(lambda model, x, a, b: (model.first(x) + a + b).sin()).eval(), use)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Shifted(Reversal):
    @classmethod
    def apply(cls, x):
        return super().apply(x) + 1


class Sparing(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.set_materialize_grads(False)
        return x * 2, x * 3

    @staticmethod
    def backward(context, first, second):
        return first * (2 if second is None else 7)


def filled_through_a_view(_, x):
    y = torch.zeros(4, 6)
    y[0][:2] = x[0, :2]
    return Reversal.apply(y)


def clamped_twice(model, x):
    model.first.weight.data.clamp_(-0.3, 0.3)
    return model.first(x)


class Listing(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return [x * 2, x * 3]

    @staticmethod
    def backward(context, first, second):
        return first + second


def buffer_updated_after_use(model, x):
    y = model.first(x) * model.norm.running_var[None]
    model.norm.running_var.data.mul_(2)
    return y


FUNCTIONS = {
    "list of results": lambda _, x: Listing.apply(x)[0] * x,
    "buffer written through data": buffer_updated_after_use,
    "view": filled_through_a_view,
    "own apply": lambda _, x: Shifted.apply(x),
    "missing gradients": lambda _, x: Sparing.apply(x)[0].sin(),
    "write through data": clamped_twice,
    "checkpoint of statistics": lambda model, x: checkpoint(model.norm, x, use_reentrant=False).sin(),
    "checkpoint of statistics, by keyword": lambda model, x: checkpoint(
        lambda y: nn.functional.batch_norm(y, model.norm.running_mean, model.norm.running_var, training=True),
        x,
        use_reentrant=False,
    ).sin(),
    "checkpoint with no gradient": lambda model, x: checkpoint(model.first, x.detach(), use_reentrant=True) * x,
    "checkpoint that draws again": lambda _, x: checkpoint(
        lambda y: nn.functional.dropout(y).sin(), x, use_reentrant=False, preserve_rng_state=False
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sampled(6)
def test_what_dynamo_would_rewrite(compare, name):
    def twice(model, x):
        (result := model(x) + model(x)).sum().backward()
        return result

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compare(Layers(FUNCTIONS[name]), twice)


def test_a_compiled_write_through_data_is_hidden_from_autograd(same):
    def clip(layer):
        layer.weight.data.clamp_(-0.1, 0.1)
        layer.bias.data.copy_(layer.bias.flip(0))

    gradients = []
    for function in (aicomp.compile(clip, fallback=False), clip):
        torch.manual_seed(0)
        layer, x = nn.Linear(6, 6), torch.randn(4, 6, requires_grad=True)
        loss = (layer(x) * layer.bias).sum()
        with torch.no_grad():
            function(layer)
        gradients.append(torch.autograd.grad(loss, x))
    same(*gradients)


STRENGTH = 1.0


def with_backward(backward):
    class Custom(torch.autograd.Function):
        strength = 1.0

        @staticmethod
        def forward(context, x, model):
            context.model, context.settings, context.strength = model, model.settings, model.strength
            context.save_for_backward(x)
            return x * 2

    Custom.backward = staticmethod(backward)
    return lambda model, x: Custom.apply(model.first(x), model)


def hooked(model, x):
    y = model.first(x)
    y.register_hook(lambda gradient: gradient * model.strength)
    return y * 2


def hooked_in_a_loop(model, x):
    for strength in (2, 3):
        x = model.first(x)
        x.register_hook(lambda gradient: gradient * strength)  # noqa: B023
    return x * 2


def surrogate(context, gradient):
    slopes = [1 + (math.pi * x * context.strength).square() for x in context.saved_tensors]
    return gradient.to(torch.float32) / sum(slope * gradient.dim() for slope in slopes), None


LATE_READERS = {
    "global": with_backward(lambda _, gradient: (gradient * STRENGTH, None)),
    "class": with_backward(lambda _, gradient: (gradient * Layers.shared_strength, None)),
    "module": with_backward(lambda context, gradient: (gradient * context.model.strength, None)),
    "dictionary": with_backward(lambda context, gradient: (gradient * context.settings["strength"], None)),
    "hook": hooked,
    "hook in a loop": hooked_in_a_loop,
    "nothing": with_backward(surrogate),
}


@pytest.mark.parametrize("is_training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("name", LATE_READERS)
@pytest.mark.sampled(9)
def test_backward_code_reads_variables_when_it_runs(compare, monkeypatch, name, is_training):
    def set_strength(model, value):
        model.strength = model.settings["strength"] = value
        monkeypatch.setattr(Layers, "shared_strength", value, raising=False)
        monkeypatch.setitem(globals(), "STRENGTH", value)

    def use(model, x):
        set_strength(model, 1.0)
        result = model(x)
        set_strength(model, -3.0)
        result.sum().backward()

    model = Layers(LATE_READERS[name]).train(is_training)
    model.settings = {}
    compare(model, use, fallback=name != "nothing")


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x, result := x**3)
        return result

    @staticmethod
    def backward(context, gradient):
        x, result = context.saved_tensors
        return gradient * (2 * x**2 + result)  # Not the true derivative.


class PartlyConstant(Cube):
    @staticmethod
    def backward(context, gradient):
        with torch.no_grad():
            slope = context.saved_tensors[0].square()
        return gradient * slope * context.saved_tensors[1]


def across_a_break(model, x):
    y = model.first(x)
    torch._dynamo.graph_break()
    return model.second(y.tanh_()).sin() * y


def narrowed(model, x):
    with torch.autocast("cpu"):
        y = (x * 4).round() @ torch.eye(6)
    return model.first(y * x).sin()


def power_iteration(model, x):
    with torch.no_grad():
        model.norm.running_mean.add_(model.first.weight.sum(0)).tanh_()
    return (model.first(x) * model.norm.running_mean.clone()).sin()


TWICE = {
    "plain": lambda model, x: model.second(model.first(x).tanh()).sin(),
    "statistics and dropout": lambda model, x: nn.functional.dropout(model.norm(model.first(x))).sin(),
    "detached": lambda model, x: model.first(x).sin() * model.second(x).detach(),
    "view": lambda model, x: model.first(x).sin().t()[1:],
    "two views": lambda model, x: model.first(x).sin().chunk(2, 1),
    "branches": lambda model, x: (y := model.first(x).sin(), model.second(y).cos()),
    "custom gradient": lambda model, x: Cube.apply(model.first(x)).sin(),
    "custom gradient with a constant": lambda model, x: PartlyConstant.apply(model.first(x)).sin(),
    "checkpoint": lambda model, x: checkpoint(lambda y: model.first(y).sin(), x, use_reentrant=False),
    "write to an input": across_a_break,
    "write to a buffer": power_iteration,
    "autocast": narrowed,
}


def total(results):
    return sum(part.square().sum() for part in results) if isinstance(results, tuple) else results.square().sum()


def penalty(model, x):
    x.register_hook(lambda gradient: gradient * 2)
    losses = [total(model(x * scale)) for scale in (1, 0.5)]
    (gradient,) = torch.autograd.grad(sum(losses), x, create_graph=True)
    (gradient.square().sum() / 100 + losses[0]).backward()
    return gradient, torch.rand(3)


def inner_step(model, x):
    weight = model.first.weight
    (gradient,) = torch.autograd.grad(total(model(x)), weight, create_graph=True)
    (gradient * weight).mean().backward()


@pytest.mark.parametrize("use", [penalty, inner_step])
@pytest.mark.parametrize("name", TWICE)
@pytest.mark.sampled(15)
def test_second_derivatives(compare, name, use):
    torch._dynamo.reset()
    with pytest.warns(aicomp.FallbackWarning, match="differentiated again"):
        compare(Layers(TWICE[name]), use)


def test_second_derivative_of_a_custom_gradient_in_eval_mode(same):
    model, x = Layers(TWICE["custom gradient"]).eval(), torch.randn(4, 6, requires_grad=True)
    slopes = [torch.autograd.grad(it(x).sum(), x, create_graph=True)[0] for it in (aicomp.compile(model), model)]
    same(*(torch.autograd.grad(slope.sum(), x) for slope in slopes))


def test_a_call_that_is_added_to_its_input_is_freed():
    fast = aicomp.compile(Layers(lambda model, x: x.flip(0) + model.first.bias))
    for _ in range(2):
        x = torch.randn(4, 6, requires_grad=True) * 2
        x += fast(x)
        memory = weakref.ref(x.untyped_storage())
        del x
    gc.collect()
    assert memory() is None


def rewrite(weight):
    weight.data.mul_(2)


def replace(weight):
    weight.data = torch.ones(1, 6)


@pytest.mark.parametrize("change", [rewrite, replace])
def test_eval_mode_refuses_a_gradient_of_weights_that_are_gone(change):
    model = Layers(lambda model, x: model.first(x).sin()).eval()
    result = aicomp.compile(model)(torch.randn(4, 6))
    change(model.first.weight)
    with pytest.raises(RuntimeError, match="needs the weights as they were"):
        result.sum().backward()


def test_eval_mode_lets_results_and_strided_inputs_be_overwritten(compare):
    def use(model, x):
        result = model(x, offsets := torch.randn(len(x), 12)[:, ::2], torch.randn(6).expand(len(x), 6))
        offsets.zero_()
        result.mul_(2).sum().backward()

    compare(Layers(lambda model, x, a, b: (model.first(x) + a).sin() + b).eval(), use)
