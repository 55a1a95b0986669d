"""The fuzz targets on their seeds, and on each input with which `python -m fuzz` once broke them."""

import pytest

from fuzz.seeds import SEEDS
from fuzz.targets import TARGETS
from tests.support import ROOT

FINDINGS = sorted((ROOT / "fuzz" / "findings").glob("[!.]*"))


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_accepts_its_seeds(name):
    assert {TARGETS[name](seed) for seed in SEEDS[name]()} == {True}


@pytest.mark.parametrize("path", FINDINGS, ids=lambda path: path.name)
def test_a_finding_stays_fixed(path):
    """Once fixed, a finding is renamed to TARGET-accepted-WHAT or TARGET-refused-WHAT."""
    name, outcome, _ = path.name.split("-", 2)
    assert ("accepted" if TARGETS[name](path.read_bytes()) else "refused") == outcome
