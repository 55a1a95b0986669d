"""Install the development tools into `.venv`, then run the tests.

Arguments go to pytest. `--install-only` stops after the install.
"""

import sys

from bootstrap import install, run

if __name__ == "__main__":
    install("--editable", ".[dev]")
    if sys.argv[1:] != ["--install-only"]:
        run("-m", "pytest", "--numprocesses=2", "--dist=worksteal", *sys.argv[1:])
