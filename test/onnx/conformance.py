"""Runs ONNX's own node tests through aicomp. It fails if any gives a wrong result, or crashes.

python test/onnx/conformance.py [PATTERN] [--eager]
"""

import argparse
import os
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from onnx.backend.test.loader import load_model_tests

import aicomp
import onnx


def as_array(value):
    if isinstance(value, list):
        return [as_array(item) for item in value]
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def require_close(actual, expected, case):
    if isinstance(expected, list):
        for got, wanted in zip(actual, expected, strict=True):
            require_close(got, wanted, case)
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (actual.dtype, actual.shape)
    if expected.dtype.kind in "biu":
        return np.testing.assert_array_equal(actual, expected)
    # The expected values were themselves computed in the type of the result, in another order.
    noise = {"float16": 2e-3, "bfloat16": 2e-2}.get(expected.dtype.name, 1e-6)
    scale = np.abs(expected[np.isfinite(expected.astype(float))].astype(float)).max(initial=0)
    limits = {"rtol": max(case.rtol, noise), "atol": max(case.atol, noise * scale)}
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), **limits)


def judge(case, path):
    onnx.save(case.model, path)
    try:
        fast = aicomp.compile(path)
        for inputs, expected in case.data_sets:
            results = fast(*as_array(list(inputs)))
            require_close([results] if len(expected) == 1 else results, as_array(list(expected)), case)
    except aicomp.UnsupportedError as error:
        return "refused", str(error)
    except AssertionError as error:
        return "wrong", " ".join(str(error).split())
    except Exception as error:
        return "crashed", f"{type(error).__name__}: {error} {getattr(error, '__notes__', '')}"
    fallbacks = aicomp.explain(fast).fallbacks
    if faults := [item for item in fallbacks if item.reason.startswith("compiling failed")]:
        return "crashed", str(faults[0])
    return ("right, with PyTorch", str(fallbacks[0])) if fallbacks else ("right", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the names of the tests")
    parser.add_argument("--eager", action="store_true", help="check only the definitions, by running them in PyTorch")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    counts = Counter()
    # Under a dispatch mode, aicomp leaves the whole call to PyTorch.
    mode = torch.utils._python_dispatch.BaseTorchDispatchMode() if options.eager else torch.no_grad()
    with tempfile.TemporaryDirectory() as folder, mode:
        os.environ["AICOMP_CACHE_DIR"] = folder
        for case in load_model_tests(kind="node"):
            if re.search(options.pattern, case.name):
                kind, detail = judge(case, Path(folder, "model.onnx"))
                counts[kind] += 1
                if kind != "right" and not (options.eager and kind.startswith("right")):
                    print(f"{kind}: {case.name}: {detail}"[:300].replace("\n", " "), flush=True)
    print("; ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    sys.exit(1 if counts["wrong"] or counts["crashed"] else 0)


if __name__ == "__main__":
    main()
