"""ONNX files, against ONNX's reference evaluator and against the PyTorch models that they were exported from."""

import pickle
import warnings

import numpy as np
import onnx.parser
import pytest
import torch
import transformers
from onnx.reference import ReferenceEvaluator

import aicomp
import onnx

pytestmark = pytest.mark.filterwarnings("error::aicomp.FallbackWarning")
random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape, dtype=np.float32)


@pytest.fixture
def write(tmp_path):
    def to_file(graph, opset=21, **options):
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "mine": 1]> {graph}')
        onnx.save(model, path := tmp_path / "a model.onnx", **options)
        return path

    return to_file


def agrees(path, *calls, fallback=False):
    fast, reference = aicomp.compile(path, fallback=fallback), ReferenceEvaluator(str(path))
    for inputs in calls:
        results, expected = fast(*inputs), reference.run(None, dict(zip(reference.input_names, inputs, strict=True)))
        for actual, wanted in zip([results] if len(expected) == 1 else results, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5, strict=True)
    return fast


SHAPE_ARITHMETIC = """
    g (float[batch, length, 6] x) => (float[?, ?] y, int64[?] steps)
    <int64[1] first = {0}, int64[1] second = {1}, int64[1] rest = {-1}, int64 zero = {0}, int64 one = {1}> {
        shape = Shape(x)
        batch = Slice(shape, first, second)
        length = Gather(shape, second)
        rows = Mul(batch, length)
        sizes = Concat<axis = 0>(rows, rest)
        flat = Reshape(x, sizes)
        count = Cast<to = 1>(length)
        y = Div(flat, count)
        end = Squeeze(rows)
        steps = Range(zero, end, one)
    }"""


def test_shape_arithmetic_stays_symbolic(write):
    fast = agrees(write(SHAPE_ARITHMETIC), *[(normal(n, n + 3, 6),) for n in (2, 3, 4, 9)])
    assert aicomp.explain(fast).compilations == 2


def test_saving_and_pickling(write, tmp_path):
    fast, x = agrees(write(SHAPE_ARITHMETIC), (normal(2, 5, 6),), (normal(3, 4, 6),)), normal(7, 2, 6)
    aicomp.save(fast, tmp_path / "saved")
    for other in (aicomp.load(tmp_path / "saved"), pickle.loads(pickle.dumps(fast))):
        np.testing.assert_allclose(other(x=x)[0], x.reshape(14, 6) / 2)


def test_an_input_that_decides_a_shape_or_a_branch(write, tmp_path):
    path = write("""
        g (float[2, 6] x, int64[2] sizes, bool flag) => (float[?, ?] y) {
            shaped = Reshape(x, sizes)
            y = If(flag) <
                then_branch = a () => (float[?, ?] z) { z = Softmax(shaped) },
                else_branch = b () => (float[?, ?] z) { z = Transpose(shaped) }>
        }""")
    cases = [((3, 4), True), ((-1, 2), True), ((3, 4), False)]
    fast = agrees(path, *[(normal(2, 6), np.array(sizes), np.array(flag)) for sizes, flag in cases])
    with pytest.raises(aicomp.UnsupportedError, match="its input 'sizes' decide shapes"):
        aicomp.save(fast, tmp_path / "saved")


def test_a_loop_is_unrolled(write):
    path = write("""
        g (float[3] x) => (float[3] last, float[4, 3] each) <int64 steps = {4}, bool yes = {1}> {
            last, each = Loop(steps, yes, x) <
                    body = b (int64 i, bool on, float[3] a) => (bool on2, float[3] a2, float[3] o) {
                on2 = Identity(on)
                step = Cast<to = 1>(i)
                a2 = Add(a, step)
                o = Mul(a2, x)
            }>
        }""")
    x = normal(3)
    last, each = aicomp.compile(path, fallback=False)(x)
    np.testing.assert_allclose(last, x + 6, rtol=1e-6)
    np.testing.assert_allclose(each, [(x + total) * x for total in (0, 1, 3, 6)], rtol=1e-5)


BRANCH = """
    g (float[n] x) => (float[?] y) <float zero = {0}, float[2] w = {2, 3}> {
        total = ReduceSum<keepdims = 0>(x)
        positive = Greater(total, zero)
        y = If(positive) <
            then_branch = a () => (float[?] z) { e = Exp(x)  s = ReduceSum(w)  z = Mul(e, s) },
            else_branch = b () => (float[?] z) { z = %s }>
    }"""


@pytest.mark.sampled(2)
@pytest.mark.parametrize("otherwise", ["Neg(x)", "Identity(x)"])
def test_a_branch_on_data_is_compiled(write, tmp_path, otherwise):
    calls = [(normal(size) + shift,) for size in (5, 50, 7) for shift in (2, -2)]
    fast = agrees(write(BRANCH % otherwise), *calls)
    assert aicomp.explain(fast).compilations == 2
    aicomp.save(fast, tmp_path / "saved")
    np.testing.assert_allclose(aicomp.load(tmp_path / "saved")(*calls[-1]), fast(*calls[-1]))


def test_branches_of_different_shapes_on_data_run_in_pytorch(write):
    path = write(BRANCH % "Concat<axis = 0>(x, x)")
    with pytest.warns(aicomp.FallbackWarning):
        agrees(path, (normal(50) + 1,), (normal(50) - 1,), fallback=True)
    with pytest.raises(aicomp.UnsupportedError, match=r"If \(node 2\).*its branches give different shapes"):
        aicomp.compile(path, fallback=False)(normal(50))


def test_a_loop_on_data_with_a_branch_inside_is_compiled_once(write, tmp_path):
    path = write("""
        g (float[2] x, int64 most) => (float[2] last) <bool yes = {1}, float limit = {100}, int64 two = {2}> {
            last = Loop(most, yes, x) <body = b (int64 i, bool on, float[2] a) => (bool on2, float[2] a2)
                    <float[2, 2] w = {1, 0.5, 0.25, 1}> {
                early = Less(i, two)
                a2 = If(early) <
                    then_branch = t () => (float[2] z) { z = Add(a, x) },
                    else_branch = e () => (float[2] z) { z = MatMul(a, w) }>
                top = ReduceMax<keepdims = 0>(a2)
                on2 = Less(top, limit)
            }>
        }""")
    fast = agrees(path, *[(abs(normal(2)), np.array(most)) for most in (0, 1, 5, 1000)])
    assert aicomp.explain(fast).compilations == 1
    aicomp.save(fast, tmp_path / "saved")
    inputs = abs(normal(2)), np.array(50)
    np.testing.assert_allclose(aicomp.load(tmp_path / "saved")(*inputs), fast(*inputs))


def test_a_loop_whose_shapes_grow_is_compiled_for_each_count(write):
    path = write("""
        g (float[2] x, int64 most) => (float[?] last) <bool yes = {1}> {
            last = Loop(most, yes, x) <body = b (int64 i, bool on, float[?] a) => (bool on2, float[?] a2) {
                on2 = Identity(on)
                a2 = Concat<axis = 0>(a, x)
            }>
        }""")
    agrees(path, *[(normal(2), np.array(most)) for most in (1, 12)])


def test_the_disk_cache_tells_models_apart(write):
    graph = "g (float[2, 3] x) => (float[?, ?] y) <float[3] w = {%s}, float k = {%s}, int64[2] s = {%s}> {%s}"
    body = "a = Mul(x, w)  b = Add(a, k)  y = Reshape(b, s)"
    cases = [("1, 2, 3", 1, "3, 2", body), ("1, 2, 3", 2, "3, 2", body), ("1, 2, 3", 2, "1, 6", body)]
    cases += [("1, 2, 4", 2, "1, 6", body), ("1, 2, 4", 2, "1, 6", body.replace("Add", "Sub"))]
    for case in cases:
        first, second = (agrees(write(graph % case), (normal(2, 3),)) for _ in range(2))
        assert [aicomp.explain(fast).history[0].from_cache for fast in (first, second)] == [False, True]


def test_kernels_name_their_nodes(write):
    fast = agrees(write('g (float[9] x) => (float[9] y) { ["/block/act"] y = Tanh(x) }'), (normal(9),))
    assert aicomp.explain(fast).kernels[0].sources[0] == "a model.onnx (block.act):0"
    aicomp.check(fast, normal(9))


def test_functions_are_expanded(write):
    path = write("""
        g (float[2, 3, 4, 4] x) => (float[2, 3, 4, 4] y) { z = MeanVarianceNormalization(x)  y = mine.Twice(z) }
        <domain: "mine", opset_import: ["": 21]> Twice (a) => (b) { b = Add(a, a) }""")
    agrees(path, (normal(2, 3, 4, 4),))


@pytest.mark.parametrize("packing_limit", [0, 1 << 30])
def test_external_weights_and_results_of_their_own(write, tmp_path, monkeypatch, packing_limit):
    monkeypatch.setattr("aicomp.onnx.reader.PACKING_LIMIT", packing_limit)
    model = onnx.load(
        write("g (float[2, 40] x) => (float[2, 40] y, float[40, 40] same) { y = MatMul(x, w) same = Identity(w) }")
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight := normal(40, 40), "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="the weights")
    fast, x = aicomp.compile(str(tmp_path / "m.onnx"), fallback=False), torch.randn(2, 40)
    fast(x)[1].zero_()
    torch.testing.assert_close(fast(x)[0], x @ torch.from_numpy(weight))
    aicomp.save(fast, tmp_path / "saved")
    np.testing.assert_array_equal(aicomp.load(tmp_path / "saved")(x)[1], weight)
    (tmp_path / "the weights").write_bytes(b"too short")
    with pytest.raises(aicomp.CompileError, match="not a valid ONNX model"):
        aicomp.compile(tmp_path / "m.onnx")
    (tmp_path / "the weights").unlink()
    with pytest.raises(aicomp.CompileError, match="the weights"):
        aicomp.compile(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("g (float[3] x) => (float[?] y) { [sorter] y = Unique(x) }", r"Unique \(node 'sorter'\)"),
        ("g (float[3] x) => (float[3] y) { y = mine.Magic(x) }", r"mine\.Magic \(node 0\)"),
        ("g (uint32[3] x) => (uint32[3] y) { y = Add(x, x) }", r"'x' of Add \(node 0\).*uint32"),
        ("g (float[3] x) => (string[3] y) { y = Cast<to = 8>(x) }", r"Cast \(node 0\).*string"),
    ],
)
def test_what_is_unsupported_is_named(write, graph, message):
    with pytest.raises(aicomp.UnsupportedError, match=message):
        aicomp.compile(write(graph))


def test_bad_files(write, tmp_path):
    with pytest.raises(FileNotFoundError):
        aicomp.compile(tmp_path / "missing.onnx")
    path = write(SHAPE_ARITHMETIC)
    for data in (b"", b"some text\n", path.read_bytes()[:-40]):
        path.write_bytes(data)
        with pytest.raises(aicomp.CompileError, match="not a valid ONNX model"):
            aicomp.compile(path)


def test_bad_arguments(write):
    fast = aicomp.compile(write(SHAPE_ARITHMETIC))
    with pytest.raises(
        ValueError, match=r"'x' must be torch.float32\['batch', 'length', 6\], not torch.float32\[2, 6\]"
    ):
        fast(normal(2, 6))
    with pytest.raises(TypeError, match=r"takes the inputs \['x'\], and was given 0 by position, 'y'"):
        fast(y=normal(2, 2, 6))


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
@pytest.mark.sampled(3)
def test_an_exported_recurrent_layer_of_any_length(tmp_path, kind):
    layer = kind(4, 5, bidirectional=True).eval()
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "length"}}}
        torch.onnx.export(layer, torch.randn(3, 2, 4), tmp_path / "m.onnx", dynamo=False, **names)
    fast = aicomp.compile(tmp_path / "m.onnx", fallback=False)
    for x in (torch.randn(length, 2, 4) for length in (3, 5, 200)):
        torch.testing.assert_close(list(fast(x)), torch.utils._pytree.tree_leaves(layer(x)))
    assert aicomp.explain(fast).compilations <= 2


@pytest.mark.slow
def test_an_exported_transformer(tmp_path):
    class Encoder(transformers.BertModel):
        def forward(self, ids, mask):
            return super().forward(ids, mask)[0]

    def batch(size, length):
        return torch.randint(0, 50, (size, length)), (
            torch.arange(length) < length - torch.arange(size)[:, None]
        ).long()

    sizes = {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
    model, axes = Encoder(transformers.BertConfig(num_hidden_layers=1, **sizes)).eval(), {0: "batch", 1: "length"}
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": ["ids", "mask"], "dynamic_axes": {"ids": axes, "mask": axes}}
        torch.onnx.export(model, batch(2, 5), tmp_path / "m.onnx", dynamo=False, **names)
    fast = aicomp.compile(tmp_path / "m.onnx", fallback=False)
    for ids, mask in (batch(2, 5), batch(3, 7), batch(4, 11)):
        torch.testing.assert_close(fast(ids, mask=mask), model(ids, mask), rtol=1e-4, atol=1e-4)
    assert aicomp.explain(fast).compilations == 2
