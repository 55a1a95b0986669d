"""Throwaway virtual environments, for other releases of the peers and for installs of this project."""

import os
import subprocess
import sys


def uv(*arguments):
    result = subprocess.run([sys.executable, "-m", "uv", *arguments], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"uv {arguments[0]} failed:\n{result.stderr}")


def make_venv(folder, *requirements):
    """Create an environment that holds `requirements` and nothing else, and return its Python."""
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    uv("venv", "--no-project", "--python", sys.executable, folder)
    uv("pip", "install", "--python", python, *requirements)
    return python
