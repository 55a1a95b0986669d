"""Creates `.venv` and installs the project in it. Uses only the standard library."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
MINIMUM_PYTHON = (3, 11)


def install(*requirements):
    """Install with pip's arguments, unless the same ones were installed for this `pyproject.toml`."""
    if sys.version_info < MINIMUM_PYTHON:
        sys.exit(f"This is Python {sys.version.split()[0]}. Run the command with Python 3.11 or later.")
    wanted = repr((str(ROOT), requirements)).encode() + (ROOT / "pyproject.toml").read_bytes()
    stamp = VENV / f"installed-{hashlib.sha256(wanted).hexdigest()[:16]}"
    if stamp.exists() and PYTHON.exists():
        return
    print(f"Installing into {VENV} ...", flush=True)
    # A failed `venv` leaves a Python without pip behind.
    if not (PYTHON.exists() and any(PYTHON.parent.glob("pip*"))):
        _step("create .venv (on Debian, install python3-venv)", sys.executable, "-m", "venv", VENV)
    _step("install the packages", PYTHON, "-m", "pip", "install", "--quiet", *requirements)
    stamp.touch()


def install_npm_packages():
    """Those of the LangGraph.js tests, if Node is there. Without them, those tests are skipped."""
    folder, node, npm = ROOT / "tests" / "js", shutil.which("node"), shutil.which("npm")
    stamp = (
        folder
        / "node_modules"
        / f".installed-{hashlib.sha256((folder / 'package.json').read_bytes()).hexdigest()[:16]}"
    )
    if not (node and npm) or stamp.exists():
        return
    print(f"Installing into {stamp.parent}, which can take minutes ...", flush=True)
    prefix = Path(subprocess.check_output([node, "-p", "process.execPath"], text=True).strip()).parents[1]
    # Where better-sqlite3 has to be compiled, the installed headers save a download.
    headers = {"npm_config_nodedir": str(prefix)} if (prefix / "include" / "node" / "node.h").exists() else {}
    command = [npm, "install", "--no-audit", "--no-fund"]
    done = subprocess.run(command, cwd=folder, env=headers | dict(os.environ), capture_output=True, text=True)
    if done.returncode:
        print(f"{done.stdout}{done.stderr}Could not install the npm packages. The cause is above.", file=sys.stderr)
    else:
        stamp.touch()


def run(*arguments):
    """Run the environment's Python in the repository's root, and exit with its status."""
    sys.exit(subprocess.call([PYTHON, *arguments], cwd=ROOT))


def _step(purpose, *command):
    if subprocess.call(command, cwd=ROOT):
        sys.exit(f"Could not {purpose}. The cause is above.")
