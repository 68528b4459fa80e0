import warnings

import pytest
import torch

import aicomp


@pytest.fixture(autouse=True)
def _isolated(tmp_path_factory, monkeypatch):
    """The tests share an empty disk cache, and falling back as a whole is an error."""
    monkeypatch.setenv("AICOMP_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "generation cache"))
    torch.manual_seed(0)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error", aicomp.FallbackWarning)
        yield
