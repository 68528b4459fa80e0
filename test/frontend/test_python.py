"""Ordinary Python in a model does what it does in eager PyTorch, call after call, while things change around it."""

import copy
import dataclasses
import functools
import gc
import os
import random
import types
import warnings
import weakref
from collections import OrderedDict, deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

import aicomp
from aicomp.frontend.backend import backend

CASES = {}
SHARED = torch.ones(4, 6)


class Plain:
    pass


def case(make):
    """`make()` gives a function, what to do before call number i (which may give its arguments), and its state."""
    CASES[make.__name__] = make


def stateless(name, function, arguments=lambda _: None):
    CASES[name] = lambda: (function, arguments, None)


def stateful(name, make, function, change=lambda state, i: None):
    def build():
        state = make()
        return lambda x: function(x, state), lambda i: (change(state, i), None)[1], state

    CASES[name] = build


def toggle(table, i):
    table.update(extra=i + 2) if i % 2 else table.pop("extra", None)


def pair(make):
    """The second object is the first in every other call."""
    return lambda i: (torch.randn(4, 6), first := make(), first if i % 2 else make())


def rows(*counts):
    return lambda i: (torch.randn(counts[i], 6),)


def or_else(function, error):
    def attempt(x, state):
        try:
            return x * function(state)
        except error:
            return x + 1

    return attempt


stateless("random_float", lambda x: x.long() * random.uniform(1, 2))
stateless("random_branch", lambda x: x * 2 if random.uniform(0, 1) < 0.5 else x + 1)
stateful("own_generator", lambda: [random.Random(3)], lambda x, state: x * state[0].random())
stateless("numpy_random", lambda x: x + torch.from_numpy(np.random.randn(4, 6)))
stateless("numpy_numbers", lambda x: (x.long() * np.log(3), x * int(np.float32(0.7) * 10)))
stateless("numpy_arrays", lambda x: x * torch.tensor(np.arange(6) / 7))
stateless(
    "numpy_types",
    lambda x, k: x * (1 + isinstance(k, int) + 2 * isinstance(k, np.ndarray)),
    lambda i: (torch.randn(3), [np.int64(1), np.array(1), 1, np.int64(1), 1][i]),
)
stateless("max_of_tensor_and_number", lambda x: (max(-x[0, 0].abs(), 0), max(x[0, 0], (-x[0, 1].abs()).sqrt())))
stateless("number_among_sizes", lambda x: x * (1 + (5 in x.shape)), rows(2, 3, 4, 5, 7))
stateless(
    "view_or_not",
    lambda x: x * 2 if x._base is None else x + 1,
    lambda i: (torch.ones(3)[:] if i % 2 else torch.ones(3),),
)
stateless(
    "leaf_or_not",
    lambda x: x * 2 if x.is_leaf else x + 1,
    lambda i: (torch.enable_grad()(lambda x: x * 1 if i % 2 else x)(torch.ones(3, requires_grad=True)),),
)
stateless("global_as_argument", lambda x: SHARED * 2 - x, lambda i: (torch.randn(4, 6) if i % 2 else SHARED,))
stateless("lists_become_one", lambda x, a, b: (a.append(1), x * len(b))[1], pair(list))
stateless("objects_become_one", lambda x, a, b: x * 2 if a is b else x + 1, pair(Plain))
stateless("objects_become_equal", lambda x, a, b: x * 2 if a in [b] else x + 1, pair(Plain))
stateful("window", lambda: deque(maxlen=2), lambda x, past: (past.append(x.detach()), sum(past) + x)[1])
stateful(
    "reordered_inside",
    lambda: OrderedDict(a=1, b=2),
    lambda x, table: (table.move_to_end(next(iter(table))), x * next(iter(table.values())))[1],
)
stateful(
    "reordered_outside",
    lambda: OrderedDict(a=1, b=2),
    lambda x, table: x * next(iter(table.values())),
    lambda table, i: table.move_to_end("ab"[i % 2]),
)
stateful("missing_key", dict, or_else(lambda table: table["extra"], KeyError), toggle)
for kind in (Plain, nn.Module):
    read = or_else(lambda it: it.extra, AttributeError)
    stateful(f"missing_attribute_{kind.__name__}", kind, read, lambda it, i: toggle(vars(it), i))
for name, read in [("get", lambda x, it: x * it.__dict__.get("extra", 7)), ("sum", lambda x, it: x * len(vars(it)))]:
    stateful(f"attributes_{name}", Plain, read, lambda it, i: toggle(vars(it), i))
for name, make in [("module", lambda: types.ModuleType("settings")), ("function", lambda: lambda: None)]:
    stateful(f"optional_of_{name}", make, lambda x, it: x * getattr(it, "extra", 1), lambda it, i: toggle(vars(it), i))


@dataclasses.dataclass
class Record:
    value: torch.Tensor


stateless("attributes_of_new_object", lambda x: vars(Record(x * 2)))


exec("def asserting(x):\n    assert x[0, 0] > 0\n    return x * 2", scope := {})  # pytest would rewrite it.
asserting = scope["asserting"]


stateless("assertion", asserting)


@case
def environment():
    def change(i):
        os.environ.update(TWICE="1") if i % 2 else os.environ.pop("TWICE", None)

    return lambda x: x * 2 if os.getenv("TWICE") else x + 1, change, None


@case
def cached_random_mask():
    mask = functools.cache(lambda width: torch.rand(width))
    return lambda x: x * mask(6), lambda _: None, None


@case
def cached_setting():
    settings = {"scale": 0}
    scale = functools.cache(lambda: settings["scale"])
    return lambda x: x * scale(), lambda i: settings.update(scale=i + 2), None


@case
def counter_on_the_class():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            type(self).calls += 1
            return x * self.calls

    return Counting(), lambda _: None, None


@case
def weak_reference():
    held = [Plain()]
    held[0].scale, reference = 2, weakref.ref(held[0])

    def change(i):
        if i == 3:
            held.clear()
            gc.collect()

    return lambda x: x * reference().scale if reference() else x + 1, change, None


@case
def builtin_hidden_by_a_global():
    def change(i):
        globals().update(abs=torch.sin) if i % 2 else globals().pop("abs", None)

    return lambda x: abs(x) + 1, change, None


@case
def patched_tensor_method():
    def change(i):
        if i % 2:
            torch.Tensor.sinh = lambda x: x * 3
        elif "sinh" in vars(torch.Tensor):
            del torch.Tensor.sinh

    return lambda x: x.sinh(), change, None


@case
def closure_of_a_new_object():
    scales = [1]

    class Helper:
        def scale(self):
            return scales[0]

    return lambda x: x * Helper().scale(), lambda i: scales.insert(0, i + 2), None


@case
def object_becomes_a_key():
    table = {Plain(): 2}
    return lambda x, key: x * table.get(key, 5), lambda i: (torch.randn(3), [Plain(), *table][i % 2]), None


class OwnAttributes(dict):
    def __init__(self):
        super().__init__(count=1)
        self.__dict__ = self


def count_and_read(x, settings):
    settings.count += 1
    return x * settings["count"]


def top_down(x):
    levels = [x, x * 2, x * 3]
    for number, level in enumerate(reversed(levels)):
        levels[1 - number] = levels[1 - number] + level
    return levels[0]


def chained(x):
    table = {0: x}
    table.update((number + 1, table[len(table) - 1] * 2) for number in range(3))
    return table[3]


def formatted_early(x):
    sizes = [len(x)]
    text = f"{sizes}"
    sizes.append(2)
    return x * 2, text


def dropped_generator(x):
    log = []

    def count():
        try:
            yield 1
        finally:
            log.append("end")

    for _ in count():
        break
    return x * (1 + len(log))


def tagged(x):
    y = x * 2
    y.tag = 3
    return x * getattr(y.float(), "tag", 1)


class Doubling(dict):
    def __getitem__(self, key):
        return super().__getitem__(key) * 2


@case
def stored_keys():
    table = {0: 1}
    keys = table.keys()
    return lambda x: (table.update({len(table): 1}), x * len(keys))[1], lambda _: None, None


def tie_at_last(layers, i):
    layers[1].weight = layers[0].weight if i >= 3 else layers[1].weight


def mode_made_earlier(x):
    inner = torch.no_grad()
    with torch.no_grad():
        with inner:
            x * 2
        y = x * 3
    return x * (1 + y.requires_grad)


def generator_without_gradients(x):
    @torch.no_grad()
    def doubles():
        yield x * 2

    return x * (1 + next(doubles()).requires_grad)


def missing_key(x):
    try:
        return {}["width"]
    except KeyError as error:
        return x * 2, str(error)


def pieces_in_order(x, places):
    return torch.cat([x * place for place in places])


stateless("set_of_small_numbers", lambda x: pieces_in_order(x, {x.dim() + 1, 1, 2} | {0}))
stateless("set_with_collisions", lambda x: pieces_in_order(x, {x.dim() + 7, 1, 5, 64}))
stateless("set_unpacked", lambda x: (x * 2, [*frozenset([4, 2])], tuple({x.dim(), 1}), {x.dim() + 7, 3}.pop()))
stateful(
    "class_given_a_length",
    lambda: type("Batch", (), {})(),
    lambda x, batch: x * 2 if batch else x + 1,
    lambda batch, i: i == 3 and setattr(type(batch), "__len__", lambda _: 0),
)
stateless("text_of_an_error", missing_key)
stateless("numpy_number_returned", lambda x: (x * 2, [np.sqrt(4), np.float32(0.1)]))
stateless("type_of_a_numpy_number", lambda x: (x * 2, type(np.sqrt(4)).__name__))
stateless("idle_dropout", lambda x: (y := x * 2, functional.dropout(y, training=False) is y))
stateful("dictionary_of_its_attributes", OwnAttributes, count_and_read)
stateless("list_written_while_reversed", top_down)
stateless("dictionary_read_while_updated", chained)
stateless("text_of_a_list", formatted_early, rows(2, 3, 4, 5, 6))
stateless("dropped_generator", dropped_generator)
stateless("attribute_of_a_tensor", tagged)
stateful("unpacked_subclass", lambda: Doubling(a=1), lambda x, table: x * {**table}["a"])
stateless("in_range", lambda x: (x * 2, torch.tensor(3 in range(9))))
stateless("max_of_size_and_float", lambda x: max(len(x), 4.5) * x.long(), rows(2, 3, 4, 5, 6))
stateless("comparison_is_true", lambda x: x * 2 if (len(x) > 3) is True else x + 1, rows(2, 3, 4, 5, 6))
stateless("mode_made_earlier", mode_made_earlier)
stateless("generator_without_gradients", generator_without_gradients)
stateless("shape_after_unsqueeze", lambda x: (y := x * 2).unsqueeze_(0) * y.shape[0])
stateless("constructor_given_a_size", lambda x: torch.FloatTensor(x.size()).zero_())
stateless("shape_as_tensor", lambda x: torch._shape_as_tensor(x) * 2)
stateless("filled_with_an_integer_tensor", lambda x: torch.full((2,), x.argmax()))
stateless("scaled_product", lambda x: (y := (x * 300).half()).clone().addcmul_(y, y, value=1e-4).isinf())
stateless("scaled_quotient", lambda x: torch.addcdiv(y := x.half(), y * 300, y * 0.001, value=1e-4).isinf())
stateful(
    "weights_tied_later",
    lambda: nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6)),
    lambda x, layers: x * sum(weight.square().sum() for weight in layers.parameters()),
    tie_at_last,
)
stateful(
    "weight_hidden_by_an_attribute",
    lambda: nn.Linear(6, 2),
    lambda x, layer: layer(x),
    lambda layer, i: i == 3 and vars(layer).update(weight=torch.ones(2, 6)),
)

# Eager PyTorch refuses these, at least in some calls.
stateless("float_into_integers", lambda x: x.long().mul_(0.5))
stateless("overlapping_write", lambda x: (y := x.detach().flatten() * 1)[1:].add_(y[:-1]))
stateless("number_too_large", lambda x: x.half().masked_fill(x > 0, -1e9))
stateless("filled_too_large", lambda x: torch.full_like(x.half(), 1e9))
stateless("size_too_large", lambda x: torch.full((3,), len(x), dtype=torch.int8), rows(2, 3, 4, 300, 5))
stateless("norm_of_mixed_types", lambda x: functional.layer_norm(x, (6,), torch.ones(6).double()))
stateless("source_of_other_shape", lambda x: x.index_add(0, torch.tensor([1]), x[:1, :1]))
stateless("max_of_nothing", lambda x: x[3:].max(0)[0], rows(6, 7, 8, 3, 4))
stateless("not_a_probability", lambda x: functional.binary_cross_entropy(x[0, :1], torch.ones(1)))
stateless("bad_sorter", lambda x: torch.searchsorted(x[0].detach(), x[1].detach(), sorter=(x[2] * 5).long()))


def history(make, prepare, is_trained):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    function, change, state = make()
    function, seen = prepare(function), []
    for i in range(5):
        args = change(i)
        args = args if isinstance(args, tuple) else (torch.randn(4, 6, requires_grad=is_trained),)
        try:
            result = function(*args)
        except (AssertionError, IndexError, RuntimeError) as error:
            result = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        visible = list(state.items() if isinstance(state, dict) else state) if isinstance(state, dict | deque) else None
        seen.append(tree_map_only(torch.Tensor, lambda it: it.detach().clone(), (result, copy.copy(visible))))
    return seen


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, equal_nan=True)
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for items in zip(actual, expected, strict=True):
            assert_same(*items)
    else:
        assert actual == expected


@pytest.mark.parametrize("how", ["inference", "training", "backend"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(2)
def test_as_in_eager(name, how):
    torch._dynamo.reset()
    prepare = functools.partial(torch.compile, backend=backend) if how == "backend" else aicomp.compile
    with torch.set_grad_enabled(how == "training"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = history(CASES[name], lambda function: function, how == "training")
        assert_same(history(CASES[name], prepare, how == "training"), expected)


def test_numbers_from_numpy_and_pure_cached_functions_stay_in_the_graph(same):
    mask, order = functools.cache(lambda size: torch.ones(size, size).tril()), np.array([2, 0, 1])

    def attend(x):
        return (x @ x.T / np.sqrt(x.shape[-1]) * mask(int(np.prod(x.shape[:1]))))[order]

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*lru_cache")
        same(aicomp.compile(attend, fallback=False)(x := torch.randn(3, 8)), attend(x))


def test_sets_whose_order_is_certain_or_unused_stay_in_the_graph(same):
    def gather(x):
        places = {9, x.dim() - 1, 64}
        return pieces_in_order(x, [*sorted(places), max(places), *(set(range(12)) - {3})]) * (64 in places)

    same(aicomp.compile(gather, fallback=False)(x := torch.randn(3, 8)), gather(x))


def test_deeply_nested_modules_are_one_graph(same):
    model = functools.reduce(lambda inner, _: nn.Sequential(inner, nn.Tanh()), range(60), nn.Linear(4, 4))
    same(aicomp.compile(model, fallback=False)(x := torch.randn(3, 4)), model(x))


def test_an_assertion_does_not_stop_training_from_being_compiled():
    fast = aicomp.compile(asserting)
    with torch.enable_grad():
        fast(torch.ones(2, 2, requires_grad=True)).sum().backward()
    assert aicomp.explain(fast).kernels
