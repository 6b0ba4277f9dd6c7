"""Fresh virtual environments, and commands that cannot see the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# Whatever could point at the checkout, or carry this process's JAX settings to another version.
_HIDDEN = ("PYTHON", "PYTEST_", "JAX_", "XLA_", "VIRTUAL_ENV")


def run(*command, cwd, **changes):
    """Runs a command that must succeed, and returns all that it printed. None unsets a variable."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_HIDDEN)}
    variables |= {"JAX_PLATFORMS": "cpu", "PIP_COMPILE": "0", **changes}
    done = subprocess.run(
        command,
        cwd=cwd,
        env={name: value for name, value in variables.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=3600,
    )
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-10_000:]}"
    return done.stdout


class Environment:
    """An empty virtual environment, and a folder beside it in which its commands run."""

    def __init__(self, folder, interpreter=sys.executable):
        self.prefix, self.work = folder / "venv", folder / "work"
        self.executable = self.prefix / "bin" / "python"
        self.work.mkdir()
        run(interpreter, "-m", "venv", "--without-pip", self.prefix, cwd=self.work)

    def python(self, *arguments):
        return run(self.executable, *arguments, cwd=self.work)

    def pip(self, *arguments, **variables):
        pip = sys.executable, "-m", "pip", "--python", self.executable
        return run(*pip, *arguments, cwd=self.work, **variables)

    def version_of(self, package):
        script = f"from importlib.metadata import version; print(version({package!r}))"
        return self.python("-c", script).strip()


def find_python(version, folder):
    """An interpreter of this version: from PATH or pyenv, or else fetched into `folder`."""
    name = f"python{version}"
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    candidates = [shutil.which(name, path=each) for each in os.get_exec_path()]
    for candidate in filter(None, [*candidates, *pyenv.glob(f"versions/{version}.*/bin/{name}")]):
        # A pyenv shim is on PATH even where its version is not selected, and then fails.
        check = subprocess.run([candidate, "-c", "import venv"], cwd=folder, capture_output=True)
        if check.returncode == 0:
            return candidate

    if shutil.which("micromamba"):
        options = "--yes", "--override-channels", "--channel", "conda-forge"
        run("micromamba", "create", *options, "-p", folder / name, f"python={version}", cwd=folder)
        return folder / name / "bin" / name
    if shutil.which("uv"):
        run("uv", "python", "install", "--no-bin", "--install-dir", folder, version, cwd=folder)
        return next(folder.glob(f"cpython-{version}.*/bin/{name}"))
    pytest.fail(f"Python {version} is needed. Put {name} on PATH, or install micromamba or uv.")
