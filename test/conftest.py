import gc
import os
from collections import Counter

import pytest

# Before PyTorch is imported. Each core has a worker, whose idle threads would spin on the others' cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of the cases of a test that is `sampled(n)`, all but every nth are `slow`."""
    seen = Counter()
    for item in items:
        if marker := item.get_closest_marker("sampled"):
            if seen[item.function] % marker.args[0]:
                item.add_marker("slow")
            seen[item.function] += 1


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    """No test reads or fills the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AICOMP_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """PyTorch keeps millions of objects from earlier tests, which each full collection would go through again."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Or MLIR's bindings would report what is frozen as a leak.
