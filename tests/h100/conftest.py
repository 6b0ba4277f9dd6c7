import pytest


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Kernels that an earlier run compiled would prove nothing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_RNN_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield
