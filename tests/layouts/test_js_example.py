"""The two-language example, run as its docs page shows it."""

import shutil
import subprocess
import sys

from tests.js.sides import FOLDER, needs_node
from tests.support import ROOT


@needs_node
def test_the_example_prints_what_the_docs_show(tmp_path):
    ignored = shutil.ignore_patterns("node_modules")
    example = shutil.copytree(ROOT / "examples" / "two_languages", tmp_path / "example", ignore=ignored)
    (example / "node_modules").symlink_to(FOLDER / "node_modules")
    printed = subprocess.run([sys.executable, example / "refund.py"], stdout=subprocess.PIPE, text=True, check=True)
    page = (ROOT / "docs" / "langgraph-js.md").read_text(encoding="utf-8")
    assert printed.stdout.splitlines() == [line for line in page.splitlines() if line.startswith(("[python]", "[js]"))]
    assert "[js] refunding 30 EUR" in printed.stdout
