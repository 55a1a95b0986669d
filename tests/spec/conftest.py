import shutil
import subprocess
from pathlib import Path

import pytest

from tests.spec.readings import Node
from tests.support import ROOT


@pytest.fixture(scope="session")
def node():
    if not (shutil.which("node") and (ROOT / "tests" / "js" / "node_modules" / "@msgpack").exists()):
        pytest.skip("no Node reader: install Node 20 or later and run `npm install` in tests/js")
    command = ["node", Path(__file__).with_name("worker.mjs")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as process:
        yield Node(process)
