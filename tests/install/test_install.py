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
from packaging.version import Version

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
OLDEST = {
    requirement.name: bound.version
    for requirement in map(Requirement, PROJECT["dependencies"])
    for bound in requirement.specifier
    if bound.operator == ">="
}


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


@pytest.fixture(scope="module", params=["oldest", "newest"])
def with_wheel(request, wheel, tmp_path_factory):
    """The wheel alone, beside the oldest versions that it declares or the newest that there are."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "oldest":
        environment = Environment(folder)
        environment.pip("install", wheel, *(f"{name}=={OLDEST[name]}" for name in OLDEST))
        assert Version(environment.version_of("jaxlib")) == Version(OLDEST["jax"])
    else:
        environment = Environment(folder, find_python("3.12", folder))
        environment.pip("install", wheel)
        assert Version(environment.version_of("jaxlib")) > Version(OLDEST["jax"])
    return environment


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
    expected |= {f"jax_rnn/_native/libjax_rnn_{name}.so" for name in ("cpu", "cudnn")}
    expected |= {"jax_rnn/py.typed"}
    assert {name for name in names if not name.startswith(metadata)} == expected
    assert re.search(r"-py3-none-(?!any)", wheel.name)


def test_the_wheel_trains_on_the_kernel(with_wheel):
    assert_trains_on_the_kernel(with_wheel)


def test_the_wheel_passes_the_core_tests(with_wheel):
    same_versions = [f"{name}=={with_wheel.version_of(name)}" for name in (*OLDEST, "jaxlib")]
    with_wheel.pip("install", "chex", "pytest", "pytest-xdist", *same_versions)
    shutil.copytree(ROOT / "tests" / "contract", with_wheel.work / "contract")
    for name in ("conftest.py", "support/reference.py", "support/rnn_cases.py"):
        shutil.copy(ROOT / "tests" / name, with_wheel.work)
    workers = "-n", "auto", "--maxprocesses", "8", "--dist", "loadfile"
    output = with_wheel.python("-m", "pytest", "-q", *workers, "-k", "not cudnn", "contract")
    assert re.search(r"\d+ passed", output)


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
    assert "installed without its CPU and cuDNN kernels" in output

    report = train(environment, source if editable else environment.prefix)
    assert report["explanation"].startswith("xla") and not report["calls_the_kernel"]
    (warning,) = report["warnings"]
    assert "slower scan" in warning and "compiler" in warning
