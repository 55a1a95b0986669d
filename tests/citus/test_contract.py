"""Tests of the other suites, on distributed tables."""

# ruff: noqa: F401
import pytest

from tests.saver.test_conformance import test_all_81_cases_pass
from tests.support.savers import LAYOUTS


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return request.param
