import pytest


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    """No test reads or fills the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AICOMP_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
