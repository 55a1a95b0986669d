"""Install the development tools into `.venv` and the npm packages into `tests/js`, then run the tests.

Arguments go to pytest. `--install-only` stops after the install.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

from bootstrap import install, install_npm_packages, run

if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        npm = pool.submit(install_npm_packages)
        install("--editable", ".[dev]")
        npm.result()
    if sys.argv[1:] != ["--install-only"]:
        run("-m", "pytest", "--numprocesses=2", "--dist=worksteal", *sys.argv[1:])
