"""The lowest release of each dependency that pyproject.toml allows, all at once."""

import subprocess
import tomllib
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import pytest

from tests.support import KINDS, ROOT, every_feature
from tests.support.venvs import make_venv
from tests.support.viewer import running

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
DECLARED = [
    *PROJECT["dependencies"],
    *(one for extra in ("postgres", "ui", "otel") for one in PROJECT["optional-dependencies"][extra]),
]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Each floor is pinned, so one that cannot be installed with the others fails here."""
    pins = [one.replace(">=", "==") for one in DECLARED]
    return make_venv(
        tmp_path_factory.mktemp("lowest") / "venv", ROOT, *pins, "langgraph<1.1", "opentelemetry-sdk", "pycryptodome"
    )


TRACED = f"""
import runpy
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

spans, reader = InMemorySpanExporter(), InMemoryMetricReader()
trace.set_tracer_provider(TracerProvider())
trace.get_tracer_provider().add_span_processor(SimpleSpanProcessor(spans))
metrics.set_meter_provider(MeterProvider([reader]))
runpy.run_path({every_feature.__file__!r}, run_name="__main__")
assert "put" in [span.attributes["db.operation.name"] for span in spans.get_finished_spans()]
assert "db.client.operation.duration" in reader.get_metrics_data().to_json()
"""

AUTOGENERATE = """
import sqlalchemy as sa, sys
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
with sa.create_engine("sqlite:///" + sys.argv[1]).connect() as connection:
    connection.exec_driver_sql("CREATE TABLE old (id integer)")
    changes = compare_metadata(MigrationContext.configure(connection), sa.MetaData())
print([(change, table.name) for change, table in changes])
"""


def test_every_feature_works_and_is_traced(python, make_database, tmp_path):
    def run(*arguments):
        result = subprocess.run([python, "-I", "-c", *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0 and "OpenTelemetry raised" not in result.stderr, result.stderr
        return result.stdout.splitlines()

    databases = {kind: make_database(kind) for kind in KINDS}
    assert run(TRACED, *databases.values()) == [every_feature.LEFT] * 2
    assert run(AUTOGENERATE, databases["sqlite"]) == ["[('remove_table', 'old')]"]
    viewer = running(databases["sqlite"], command=[python.with_name("langgraph-compat")], cwd=tmp_path)
    with viewer as url, build_opener(ProxyHandler({}), HTTPCookieProcessor()).open(url) as response:
        assert "async lent" in response.read().decode()
