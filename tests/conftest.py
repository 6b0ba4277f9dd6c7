"""Settings and fixtures for the whole test tree."""

import contextlib
import functools
import gc
import itertools
import os
import zlib

import jax
import pytest

pytest.register_assert_rewrite("any_cell", "rnn_cases", "rnn_fuzz")

LINKS = ("alone", "cluster", "mail")


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="compile as users do, which is slow")
    parser.addoption(
        "--link",
        choices=[*LINKS, "planned"],
        help='how the blocks of "cuda" are linked; by default the tests take turns',
    )


def pytest_configure(config):
    """The tests' arrays are tiny, so compiling takes nearly all of their time."""
    if config.getoption("optimized"):
        return
    jax.config.update("jax_disable_most_optimizations", True)
    if jax.__version_info__ < (0, 11):  # This compiles four times faster. Newer XLA aborts on it.
        flags = os.getenv("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {flags}"


_files_run = itertools.count(1)


@pytest.fixture(scope="module", autouse=True)
def _few_programs():
    """Each compiled program takes memory maps, and XLA crashes past the limit of those."""
    if next(_files_run) % 20 == 0:
        jax.clear_caches()
        gc.collect()


@functools.cache
def _cudnn_device():
    """A real GPU if there is one; otherwise the CPU, with the stand-in for cuDNN installed."""
    if jax.default_backend() == "gpu":
        return jax.devices()[0]
    from cudnn.stand_in import install

    install()
    return jax.devices("cpu")[0]


@pytest.hookimpl(tryfirst=True)  # Before `-m` has its say.
def pytest_collection_modifyitems(items):
    for item in items:
        options = item.callspec.params if hasattr(item, "callspec") else {}
        if options.get("implementation") == "cuda" or item.path.parent.name == "cuda_kernel":
            item.add_marker("cuda")


def _generated_kernel(request):
    """On a real GPU if there is one, and otherwise on the simulator."""
    from cuda_kernel import simulation

    link = request.config.getoption("link") or LINKS[zlib.crc32(request.node.name.encode()) % 3]
    return (simulation.over if jax.default_backend() == "gpu" else simulation.installed)(link)


@pytest.fixture(params=["xla", "cpu", "cuda", "cudnn", "hoisted"])
def implementation(request):
    """Each implementation's name, with a device that runs it as the default device.

    Nothing is skipped, so a missing kernel fails its tests. `rnn_cases.on` changes the list.
    """
    if request.param == "cudnn":
        device = _cudnn_device()
    else:
        device = jax.devices(None if request.param in ("xla", "cuda", "hoisted") else "cpu")[0]
    kernel = _generated_kernel(request) if request.param == "cuda" else contextlib.nullcontext()
    with jax.default_device(device), jax.default_matmul_precision("highest"), kernel:
        yield request.param
