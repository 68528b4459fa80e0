"""aicomp and its peers. Each takes a module or an ONNX file, and gives a function that runs it on the inputs."""

import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

import aicomp

Inputs = tuple[Tensor, ...]
Run = Callable[[], object]
Engine = Callable[[Any, Inputs], Run]


def eager(model: Any, inputs: Inputs) -> Run:
    if _is_file(model):
        from aicomp.onnx.model import in_pytorch

        model = in_pytorch(model)
    return lambda: model(*inputs)


def compiled(model: Any, inputs: Inputs, **options: Any) -> Run:
    return eager(aicomp.compile(model, **options), inputs)


def inductor(model: Any, inputs: Inputs, **options: Any) -> Run:
    import torch._inductor.config

    torch._inductor.config.freezing = True
    return eager(torch.compile(model, dynamic=False, **options), inputs)


def onnxruntime(model: Any, inputs: Inputs) -> Run:
    import onnxruntime as ort

    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with _onnx_file(model, inputs) as path:
        session = ort.InferenceSession(path, options)
    feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)


def openvino(model: Any, inputs: Inputs) -> Run:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # It would report usage over the network.
    import openvino as ov

    # Left alone it computes float32 models in bfloat16 on some processors.
    config = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,
    }
    with _onnx_file(model, inputs) as path:
        request = ov.Core().compile_model(path, "CPU", config).create_infer_request()
    feed = [x.numpy() for x in inputs]
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()


ENGINES: dict[str, Engine] = {
    "aicomp": compiled,
    "aicomp_winograd": lambda model, inputs: compiled(model, inputs, winograd=True),
    "eager": eager,
    "inductor": inductor,
    "inductor_graphs": lambda model, inputs: inductor(model, inputs, mode="reduce-overhead"),
    "inductor_autotune": lambda model, inputs: inductor(model, inputs, mode="max-autotune"),
    "onnxruntime": onnxruntime,
    "openvino": openvino,
}


def installed_peers(model: Any) -> list[str]:
    """Those that can take the model on a CPU."""
    can_export = _is_file(model) or importlib.util.find_spec("onnxscript")
    of_onnx = [name for name in ("onnxruntime", "openvino") if can_export and importlib.util.find_spec(name)]
    return ["eager", *([] if _is_file(model) else ["inductor"]), *of_onnx]


def _is_file(model: Any) -> bool:
    return isinstance(model, str | os.PathLike)


@contextmanager
def _onnx_file(model: Any, inputs: Inputs) -> Iterator[str]:
    if _is_file(model):
        yield os.fspath(model)
        return
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(model, inputs, path := f"{folder}/model.onnx", verbose=False)
        yield path
