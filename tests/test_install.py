"""The project as users get it: installed outside the checkout, with only its declared dependencies."""

import os
import shutil
import subprocess
import tomllib
import zipfile
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.support import KINDS, ROOT, run_sql
from tests.support.venvs import make_venv, uv
from tests.support.viewer import running

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
SOURCES = ("langgraph_compat", "migrations", "pyproject.toml", "README.md", ".gitignore")


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    # Bytecode is written, so that the second process does not compile every package again.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of the files that a release is made from, uncommitted changes included."""
    (folder := tmp_path / "source").mkdir()
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    return folder


def run_example(python, database, folder):
    example = shutil.copy(ROOT / "examples" / "pause_and_resume.py", folder)
    assert "paused: Refund 42 EUR?" in run(python, example, "start", database, cwd=folder)
    resumed = run(python, example, "approve", database, cwd=folder)
    assert "finished: refunded 42 EUR" in resumed
    assert "adding up" not in resumed
    assert run_sql(database, "SELECT count(*) FROM compat_schema_version") == [(1,)]


def test_a_wheel_runs_on_sqlite_without_a_postgres_driver(source, tmp_path, sqlite_path):
    uv("build", "--out-dir", tmp_path, source)  # Builds the wheel from the source archive.
    [wheel] = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "langgraph_compat/py.typed" in names
    assert all(name.startswith("langgraph_compat") for name in names)
    python = make_venv(tmp_path / "venv", wheel, "langgraph")
    shutil.rmtree(source)
    assert not list((tmp_path / "venv").rglob("psycopg"))
    run_example(python, sqlite_path, tmp_path)
    assert "Usage" in run(python.with_name("langgraph-compat"), "--help", cwd=tmp_path)


def test_a_wheel_with_only_the_extra_ui_serves_the_demo(source, tmp_path):
    uv("build", "--wheel", "--out-dir", tmp_path, source)
    [wheel] = tmp_path.glob("*.whl")
    python = make_venv(tmp_path / "venv", f"{wheel}[ui]")
    shutil.rmtree(source)
    assert not list((tmp_path / "venv").glob("lib/*/site-packages/langchain"))
    with running("--demo", command=[python.with_name("langgraph-compat")], cwd=tmp_path) as url:
        for path, words in ("thread?id=analysis-returns&", "Waiting for approval"), ("static/style.css?", ".lineage"):
            with build_opener(ProxyHandler({})).open(url.replace("?", path)) as response:
                assert words in response.read().decode()


def test_a_git_url_runs_on_postgres(source, tmp_path, postgres_url):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for arguments in ["init"], ["add", "."], [*identity, "commit", "--message=Release"]:
        run("git", *arguments, cwd=source)
    python = make_venv(tmp_path / "venv", f"langgraph-compat[postgres] @ git+{source.as_uri()}", "langgraph")
    shutil.rmtree(source, ignore_errors=True)
    run_example(python, postgres_url, tmp_path)


ON_THE_OLDEST = """
import asyncio, sys
from importlib.metadata import version
from fixtures.python.scenarios import SCENARIOS, plain, thread
from langgraph_compat import SQLSaver, postgres, sqlite

print(version("langgraph-checkpoint"))
for database in sys.argv[1:]:
    for layout in "python", "compact":
        for name in "chat", "failed-send", "subgraphs":
            scenario, where = SCENARIOS[name], thread(name + layout)
            with SQLSaver(database, layout=layout) as saver:
                graph = scenario.build(saver)
                scenario.start(graph, where)
                [last] = [items[-1] for items in plain(asyncio.run(graph.ainvoke(None, where))).values()]
                print(last)
"""


def test_the_oldest_declared_langgraph_checkpoint(source, tmp_path, make_database):
    [declared] = [one for one in PROJECT["dependencies"] if one.startswith("langgraph-checkpoint>=")]
    oldest = declared.partition(">=")[2]
    python = make_venv(tmp_path / "venv", f"{source}[postgres]", f"langgraph-checkpoint=={oldest}", "langgraph<1.1")
    (scenarios := tmp_path / "fixtures" / "python").mkdir(parents=True)
    shutil.copy(ROOT / "fixtures" / "python" / "scenarios.py", scenarios)
    printed = run(python, "-c", ON_THE_OLDEST, *map(make_database, KINDS), cwd=tmp_path).splitlines()
    assert printed == [oldest, *["ai 4: It is -3 °C.", "3 on the second try", "two"] * 4]
