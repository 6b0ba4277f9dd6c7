"""Every way to install the package, outside the checkout and in fresh environments."""

import json
import os
import re
import shutil
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest
from environments import Environment, find_python, run
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
# The folders of tests that other versions run: without the Flax extra, and with it.
CORE_TESTS = ("cells", "compiler", "contract", "packing", "parameters", "research", "sharding")
FLAX_TESTS = ("flax_modules",)
# These tests, though not the package, call `nnx.as_pure` and `nnx.view`, which Flax 0.12.0 lacks.
NEED_NEWER_FLAX = ("(flat_draw_the_same_weights and nnx)", "nnx_dropout_follows_eval_view")


def lower_bounds(requirements):
    """Each package that has a lower bound, pinned to it."""
    return [
        f"{requirement.name}=={bound.version}"
        for requirement in map(Requirement, requirements)
        for bound in requirement.specifier
        if bound.operator == ">="
    ]


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """A folder with the source archive, and a wheel built from that archive."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def archive(dist):
    (path,) = dist.glob("*.tar.gz")
    return path


@pytest.fixture(scope="module")
def wheel(dist):
    (path,) = dist.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def with_dependencies(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("dependencies"))
    environment.pip("install", *PROJECT["dependencies"])
    return environment


def train(environment, package_folder):
    """Checks that the package in this folder learns, and returns the report of train.py."""
    script = shutil.copy(Path(__file__).with_name("train.py"), environment.work)
    report = json.loads(environment.python(script).splitlines()[-1])
    assert Path(report["file"]).is_relative_to(package_folder)
    assert report["losses"][-1] < report["losses"][0] / 10
    return report


def assert_trains_on_the_kernel(environment):
    report = train(environment, environment.prefix)
    assert report["explanation"].startswith("cpu") and report["calls_the_kernel"]
    assert report["warnings"] == []


def test_the_source_archive_holds_no_junk(archive):
    with tarfile.open(archive) as tar:
        names = [member.name.partition("/")[2] for member in tar if not member.isdir()]
    files = {"CMakeLists.txt", "LICENSE", "Makefile", "PKG-INFO", "README.md", "pyproject.toml"}
    folders = {"benchmarks", "docs", "examples", "ffi", "jax_rnn", "requirements", "tests", "tools"}
    assert {name.split("/")[0] for name in names if not name.startswith(".")} >= files | folders
    junk = r"(^|/)(\.(?!gitignore$|clang-format$)|(__pycache__|_native|build|dist|out)/)"
    assert [name for name in names if re.search(rf"{junk}|\.(so|o|pyc|log|orig|whl)$", name)] == []
    assert archive.stat().st_size < 5 * 2**20


def test_the_wheel_holds_the_package_its_libraries_and_its_licence(wheel):
    metadata = f"jax_rnn-{PROJECT['version']}.dist-info/"
    with zipfile.ZipFile(wheel) as contents:
        names = {name for name in contents.namelist() if not name.endswith("/")}
        assert b"Apache License" in contents.read(f"{metadata}licenses/LICENSE")
    expected = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("jax_rnn/**/*.py")}
    expected |= {f"jax_rnn/_native/libjax_rnn_{name}.so" for name in ("cpu", "cuda", "cudnn")}
    expected |= {"jax_rnn/py.typed"}
    assert {name for name in names if not name.startswith(metadata)} == expected
    assert re.search(r"-py3-none-(?!any)", wheel.name)


def assert_passes(environment, folders, left_out=()):
    """Runs these folders of tests against the installed package, and keeps its JAX."""
    same_versions = [f"{name}=={environment.version_of(name)}" for name in ("jax", "numpy")]
    tools = "chex", "flatbuffers", "hypothesis", "pytest", "pytest-xdist"
    environment.pip("install", *tools, *same_versions)
    for name in ("benchmarks", "docs", "examples", "ffi", "tests"):
        shutil.copytree(ROOT / name, environment.work / name, dirs_exist_ok=True)
    for path in (ROOT / "pyproject.toml", Path(__file__).with_name("one_case_each.py")):
        shutil.copy(path, environment.work)
    count = os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS", "auto")
    workers = "-n", count, "--maxprocesses", "8", "--dist", "loadfile"
    wanted = " and ".join(f"not {words}" for words in ("cuda", "cudnn", *left_out))
    selection = "-p", "one_case_each", "-k", wanted, *(f"tests/{name}" for name in folders)
    assert re.search(r"\d+ passed", environment.python("-m", "pytest", "-q", *workers, *selection))


def test_the_oldest_versions_work(wheel, tmp_path):
    python = PROJECT["requires-python"].removeprefix(">=")
    environment = Environment(tmp_path, find_python(python, tmp_path))
    pins = lower_bounds(PROJECT["dependencies"])
    environment.pip("install", wheel, *pins)
    assert f"jax=={environment.version_of('jaxlib')}" in pins
    assert_trains_on_the_kernel(environment)
    # Here Python imports the sources, which must find the installed binary.
    assert "cpu: ok" in run(environment.executable, "-m", "jax_rnn", cwd=ROOT)

    pins += lower_bounds(EXTRAS["flax"] + EXTRAS["optax"])
    environment.pip("install", f"{wheel}[flax,optax]", *pins)
    assert_passes(environment, CORE_TESTS + FLAX_TESTS, NEED_NEWER_FLAX)


def test_the_newest_versions_work(wheel, tmp_path):
    """The extras come second, since they may hold JAX back."""
    environment = Environment(tmp_path, find_python("3.13", tmp_path))
    environment.pip("install", wheel)
    assert f"jax=={environment.version_of('jaxlib')}" not in lower_bounds(PROJECT["dependencies"])
    assert_trains_on_the_kernel(environment)
    environment.pip("install", f"{wheel}[optax]")
    assert_passes(environment, CORE_TESTS)

    environment.pip("install", f"{wheel}[equinox,examples,haiku]")
    environment.python("-c", "import equinox, haiku")
    assert_passes(environment, FLAX_TESTS)


def test_a_git_url_trains_on_the_kernel(tmp_path):
    """This installs the last commit, without any changes since."""
    environment = Environment(tmp_path)
    environment.pip("install", f"git+{ROOT.as_uri()}")
    assert_trains_on_the_kernel(environment)


def no_tools(folder):
    """No compiler, CMake, Ninja or make."""
    return {"PATH": str(folder), "CXX": None, "CC": None}


def missing_compiler(folder):
    return {"CXX": str(folder / "c++")}


def old_compiler(folder):
    """A compiler that passes CMake's checks, but knows no C++17."""
    script = folder / "c++"
    script.write_text(f'#!/bin/sh\nexec {os.environ.get("CXX", "c++")} "$@" -std=c++11\n')
    script.chmod(0o755)
    return {"CXX": str(script)}


@pytest.mark.parametrize(
    "machine, editable", [(no_tools, False), (missing_compiler, True), (old_compiler, False)]
)
def test_without_a_compiler_it_installs_says_so_and_runs_the_scan(
    with_dependencies, archive, tmp_path, machine, editable
):
    environment = with_dependencies
    environment.pip("uninstall", "--yes", "jax_rnn")
    # From an archive, pip would keep the first case's wheel and serve it to the others.
    shutil.unpack_archive(archive, tmp_path)
    source = tmp_path / archive.name.removesuffix(".tar.gz")
    options = ["--verbose", "--editable"] if editable else ["--verbose"]
    output = " ".join(environment.pip("install", *options, source, **machine(tmp_path)).split())
    assert "installed without its CPU and GPU kernels" in output

    report = train(environment, source if editable else environment.prefix)
    assert report["explanation"].startswith("hoisted") and not report["calls_the_kernel"]
    (warning,) = report["warnings"]
    assert "slower implementation" in warning and "compiler" in warning
