import pytest

from langgraph_compat.ui.server import sample_database


@pytest.fixture(scope="session")
def samples():
    """The path of the demo's database. Tests only read it."""
    with sample_database() as path:
        yield path
