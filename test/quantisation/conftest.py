import warnings

import pytest
import torch

import aicomp


@pytest.fixture(autouse=True)
def _seeded_inference():
    """Kernels are chosen by the number of threads, so it is the same on every host."""
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.manual_seed(0)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error", aicomp.FallbackWarning)
        yield
    torch.set_num_threads(threads)


@pytest.fixture
def error():
    return lambda actual, expected: float((actual.double() - expected.double()).norm() / expected.double().norm())


@pytest.fixture
def integer_products():
    """How many matmuls and convolutions of the latest call multiply bytes."""
    from aicomp.dialects.context import parse_module
    from aicomp.passes.graph.pipeline import CLEAN_UP, QUANTIZE

    def count(fast):
        (part,) = aicomp.explain(fast).parts
        module = parse_module(part.graph)
        for step in (*CLEAN_UP, *QUANTIZE):
            step(module.operation)
        lines = str(module).splitlines()
        return sum(('"graph.matmul"' in line or '"graph.conv"' in line) and "xui8" in line for line in lines)

    return count
