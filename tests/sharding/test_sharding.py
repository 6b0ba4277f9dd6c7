"""What needs several devices runs in its own processes, as JAX fixes their number at start-up."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent


def run(*arguments, **variables):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", **variables}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_four_devices():
    files = sorted(HERE.glob("*on_four_devices.py"))
    report = run("-m", "pytest", "-q", *files, JAX_NUM_CPU_DEVICES="4")
    assert "skipped" not in report


def test_two_processes_train_as_one_does():
    example = HERE.parents[1] / "examples" / "data_parallel.py"
    one, two = (run(example, "--steps", "30", "--spawn", count) for count in "12")
    assert "2 devices in 2 processes" in two
    assert "cpu: " in two
    alone, together = (np.float64(re.findall(r"loss (\S+)", text)) for text in (one, two))
    assert together[-1] < 0.8 * together[0]
    np.testing.assert_allclose(together, alone, rtol=1e-3)


SECOND_PROCESS = """
import pathlib, pickle, sys
import jax, numpy as np, jax_rnn
from jax.experimental import serialize_executable
from jax.sharding import AxisType, PartitionSpec as P

spec, file = jax_rnn.GRUSpec(2, 3), pathlib.Path(sys.argv[1])
with jax.set_mesh(jax.make_mesh((4,), ("rows",), (AxisType.Auto,))):
    flat = jax.device_put(np.linspace(-1, 1, jax_rnn.params_size(spec), dtype="f"), P())
    x = jax.device_put(np.linspace(-1, 1, 24, dtype="f").reshape(4, 3, 2), P("rows"))
    if file.exists():
        loaded = serialize_executable.deserialize_and_load(*pickle.loads(file.read_bytes()))
        print("loaded", loaded(flat, x).tolist())
    jax.monitoring.register_event_listener(lambda event, **_: print(event))
    gradient = jax.grad(lambda *a: jax_rnn.rnn(spec, *a, implementation="cpu")[1].sum())
    compiled = jax.jit(gradient).lower(flat, x).compile()
    print("compiled", compiled(flat, x).tolist())
    file.write_bytes(pickle.dumps(serialize_executable.serialize(compiled)))
"""


def test_a_second_process_reuses_a_program_on_an_automatic_mesh(tmp_path):
    variables = {
        "JAX_NUM_CPU_DEVICES": "4",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (run("-c", SECOND_PROCESS, tmp_path / "program", **variables) for _ in "12")
    assert "cache_hits" not in first and "cache_hits" in second and "cache_misses" not in second
    (result,) = re.findall("compiled (.*)", first)
    assert f"loaded {result}" in second and f"compiled {result}" in second
