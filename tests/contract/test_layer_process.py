"""What needs a process of its own: importing, loading the kernel, its switches, and memory."""

import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental import serialize_executable

import jax_rnn
from jax_rnn._backends import cpu, library

BINARIES = Path(library.load("cpu")._name).parent

# Prints the running sums of ones, [1, 2, 3], and what `explain` says.
SUMS = """
import jax, numpy as np, jax_rnn
one = np.ones((1, 1), np.float32)
spec = jax_rnn.ElmanSpec(1, 1, bias=False, nonlinearity="relu")
arguments = spec, (jax_rnn.CellParams(one, one),), np.ones((3, 1), np.float32)
def sums(**options):
    try:
        print(np.ravel(jax_rnn.rnn(*arguments, **options)[1]).tolist())
        print(jax_rnn.explain(*arguments, **options))
    except ValueError as error:
        print("ValueError:", error)
"""


def python(*arguments, status=0, **variables):
    """What a fresh interpreter prints, to either stream."""
    done = subprocess.run(
        [sys.executable, *arguments],
        env={**os.environ, "JAX_PLATFORMS": "cpu", **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def importing_from(*folders):
    """Lines that put these folders first, even before an editable install."""
    return f"""
import sys
sys.meta_path[:] = [f for f in sys.meta_path if "editable" not in f.__module__]
sys.path[:0] = {list(map(str, folders))}"""


def copy_sources(folder):
    """The package as a clone has it, with no binary."""
    ignored = shutil.ignore_patterns("_native", "__pycache__")
    return shutil.copytree(Path(jax_rnn.__file__).parent, folder / "jax_rnn", ignore=ignored)


def test_importing_loads_no_framework_and_starts_no_backend():
    script = """
import sys

class Spy:  # It sees attempts too, so the check holds where these are not installed.
    asked = set()
    def find_spec(self, name, *_):
        self.asked.add(name.partition(".")[0])

import jax
from jax._src import xla_bridge
sys.meta_path.insert(0, Spy())
import jax_rnn
jax_rnn.params_size(jax_rnn.LSTMSpec(3, 5))
assert "jax_rnn" in Spy.asked
print(sorted(Spy.asked & {"flax", "optax", "torch", "keras", "tensorflow", "onnx", "haiku"}))
print(xla_bridge.backends_are_initialized())
"""
    assert python("-W", "error:::jax_rnn", "-c", script).split() == ["[]", "False"]


def test_a_plain_import_gives_the_cells():
    script = "import jax_rnn; print(jax_rnn.cells.gru_step.__name__)"
    assert python("-c", script).split() == ["gru_step"]


@pytest.mark.parametrize(
    "fault, reason",
    [
        ("missing", "is not in"),
        ("corrupt", "does not load"),
        ("too_new", "was built for XLA FFI"),
        ("stale", "was built from other sources"),
    ],
)
def test_an_unusable_binary_warns_once_and_is_handed_on(tmp_path, fault, reason):
    script, variables = SUMS, {"JAX_RNN_LIBRARY_DIR": str(tmp_path)}
    if fault == "corrupt":
        (tmp_path / "libjax_rnn_cpu.so").write_bytes(b"\x7fELF" + bytes(100))
    if fault == "too_new":  # The real binary, beside a jaxlib older than any.
        header = tmp_path / "xla" / "ffi" / "api" / "c_api.h"
        header.parent.mkdir(parents=True)
        header.write_text("#define XLA_FFI_API_MAJOR 0\n#define XLA_FFI_API_MINOR 0\n")
        script, variables = f"import jax; jax.ffi.include_dir = lambda: {str(tmp_path)!r}{SUMS}", {}
    if fault == "stale":  # The real binary, beside sources that have moved on.
        with (copy_sources(tmp_path) / "_backends" / "library.py").open("a") as source:
            source.write("INTERFACE_VERSION += 1\n")
        variables = {"JAX_RNN_LIBRARY_DIR": str(BINARIES)}
        script = importing_from(tmp_path) + SUMS
    script += "sums(); sums(time_major=True); sums(implementation='cpu')"

    output = python("-W", "always::RuntimeWarning", "-c", script, **variables)
    assert output.count("[1.0, 2.0, 3.0]") == 2
    assert len(re.findall(f"RuntimeWarning: .*{reason}", output)) == 1
    assert re.search(f"^hoisted.*{reason}", output, re.MULTILINE)
    assert re.search(f"ValueError: .*cpu.*{reason}", output)


def test_sources_in_a_clone_find_the_installed_binary(tmp_path):
    clone, site = tmp_path / "clone", tmp_path / "site-packages"
    copy_sources(clone)
    shutil.copytree(BINARIES, copy_sources(site) / "_native")
    script = f"""{importing_from(clone, site)}{SUMS}sums()
print(jax_rnn.__file__, jax_rnn._backends.library.load("cpu")._name)
"""
    output = python("-c", script, JAX_RNN_LIBRARY_DIR="")
    paths = f"{re.escape(str(clone))}.* {re.escape(str(site))}"
    assert re.search(rf"\[1.0, 2.0, 3.0\]\ncpu.*\n{paths}", output)


def test_a_serialized_executable_runs_after_a_bare_import(tmp_path):
    spec = jax_rnn.GRUSpec(2, 3)
    flat = np.linspace(-1, 1, jax_rnn.params_size(spec), dtype=np.float32)

    def loss(flat):
        return jax_rnn.rnn(spec, flat, np.ones((4, 2), np.float32), implementation="cpu")[1].sum()

    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(lambda flat: loss(flat) + jax.grad(loss)(flat)).lower(flat).compile()
    file = tmp_path / "executable"
    file.write_bytes(pickle.dumps((serialize_executable.serialize(compiled), flat)))
    script = """
import pathlib, pickle, sys
import jax, jax_rnn
from jax.experimental.serialize_executable import deserialize_and_load
parts, flat = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
print(deserialize_and_load(*parts, execution_devices=jax.devices()[:1])(flat).tolist())
"""
    assert str(compiled(flat).tolist()) in python("-c", script, file)


def test_importing_registers_the_cudnn_handlers():
    script = """
import jax
jax.ffi.register_ffi_target = lambda name, handler, platform: print(name, platform)
import jax_rnn
"""
    expected = {f"jax_rnn_cudnn_{name} CUDA" for name in ("infer", "forward", "backward")}
    assert expected <= set(python("-c", script).splitlines())


def test_a_switch_may_be_set_after_the_import():
    slowest = cpu.instruction_sets()[0]
    output = python("-c", f"{SUMS}import os; os.environ['JAX_RNN_CPU_ISA'] = {slowest!r}; sums()")
    assert re.search(f"cpu.*{slowest}", output)


def test_a_large_pool_splits_work_as_the_usable_cores_do():
    """A split by rows changes the order of the gradient's sums, so the bits tell splits apart."""
    script = """
import jax, numpy as np, jax_rnn
from jax_rnn._backends.cpu import cores
from jax_rnn._backends import cpu
cores.usable = lambda: 1
spec, rng = jax_rnn.GRUSpec(16, 32), np.random.default_rng(0)
flat = rng.normal(0, 0.1, jax_rnn.params_size(spec)).astype(np.float32)
inputs = rng.normal(size=(256, 50, 16)).astype(np.float32)
gradient = jax.jit(jax.grad(lambda flat: jax_rnn.rnn(spec, flat, inputs)[1].sum()))
usual = np.asarray(gradient(flat))
for threads in (1, 32):
    with cpu.forced(threads=threads):
        print(np.array_equal(usual, gradient(flat)))
"""
    assert python("-c", script, NPROC="32", PJRT_NPROC="32").split() == ["True", "False"]


def test_cudnn_without_a_gpu_is_refused():
    output = python("-c", f"{SUMS}sums(implementation='cudnn'); sums()")
    assert re.search(r"ValueError: .*cudnn.*\n\[1.0, 2.0, 3.0\]\ncpu", output)


def test_the_environment_forces_the_instruction_set():
    slowest = cpu.instruction_sets()[0]
    output = python("-c", f"{SUMS}sums()", JAX_RNN_CPU_ISA=slowest, JAX_RNN_CPU_THREADS="64")
    assert re.search(rf"\[1.0, 2.0, 3.0\]\ncpu.*{slowest}", output)


@pytest.mark.parametrize("variable", ["JAX_RNN_CPU_ISA", "JAX_RNN_CPU_THREADS"])
def test_a_wrong_switch_is_named(variable):
    output = python("-c", f"{SUMS}sums()", **{variable: "many"})
    assert output.startswith("ValueError") and variable in output and "many" in output


def test_the_report_names_versions_and_checks_the_kernel():
    output = python("-m", "jax_rnn")
    for fact in (jax_rnn.__version__, jax.__version__, cpu.instruction_set()):
        assert fact in output
    for name in ("cpu", "cpu, compiled cells", "hoisted, compiled cells"):
        assert re.search(f"^{name}: ok.*agree with xla", output, re.M)
    assert "\nxla: ok" in output and "\ncudnn: not in use" in output


def test_the_report_fails_on_a_kernel_that_is_wrong():
    script = """
import runpy
from jax_rnn._backends import cpu
cell = cpu.kernel._cell
cpu.kernel._cell = lambda spec: cpu.kernel._RELU if cell(spec) == cpu.kernel._TANH else cell(spec)
runpy.run_module("jax_rnn", run_name="__main__")
"""
    assert "cpu: FAILED" in python("-c", script, status=1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
def test_a_kernel_that_cannot_allocate_raises_and_the_process_lives():
    script = """
import pathlib, resource
import jax, jax.numpy as jnp, numpy as np, jax_rnn

# The kernel packs a copy of these 144 MiB of weights, and XLA itself needs next to nothing.
spec = jax_rnn.ElmanSpec(1, 6144, bias=False, nonlinearity="relu")
params = (jax_rnn.CellParams(jnp.ones((6144, 1)), jnp.zeros((6144, 6144))),)
inputs = jnp.ones((2, 20, 1))
run = jax.jit(lambda *args: jax_rnn.rnn(spec, *args, implementation="cpu")[1])
run = run.lower(params, inputs).compile()
jax.block_until_ready(params)

usual = resource.getrlimit(resource.RLIMIT_AS)
mapped = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 32 * 2**20, usual[1]))
try:
    run(params, inputs).block_until_ready()
except jax.errors.JaxRuntimeError as error:
    print("raised", error)
resource.setrlimit(resource.RLIMIT_AS, usual)
print("then", np.asarray(run(params, inputs)).mean())
"""
    assert re.search(r"raised RESOURCE_EXHAUSTED.*jax_rnn.*\nthen 1.0", python("-c", script))
