import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from rollout.doctor.versions import check_versions
from rollout.models import versions
from tests.jobs import ROLLOUT, TIMEOUT_S

ROOT = Path(__file__).parents[2]


def ranges(lines):
    requirements = [Requirement(line) for line in lines if not line.startswith("#")]
    return {requirement.name: requirement.specifier for requirement in requirements}


def pins(path):
    pinned = ranges((ROOT / path).read_text().splitlines())
    return {name: str(pin)[2:] for name, pin in pinned.items() if str(pin).startswith("==")}


@pytest.fixture
def pretend(monkeypatch):
    def install(changes):
        installed = pins("scripts/constraints.txt") | {"cuda-bindings": "13.5.1"} | changes
        monkeypatch.setattr(versions, "installed_version", installed.get)

    return install


@pytest.mark.parametrize("package", versions.LIBRARIES + versions.TRAINERS)
def test_each_tested_range_has_an_upper_bound(package):
    assert not versions.is_tested(package, "999")


@pytest.mark.parametrize("trainer", versions.TRAINERS)
def test_the_suites_run_inside_the_ranges(trainer):
    suite = pins("scripts/constraints.txt") | pins(f"scripts/trainers/{trainer.removeprefix('ms-')}.txt")
    packages = [trainer, *suite.keys() & versions.LIBRARIES]
    assert [package for package in packages if not versions.is_tested(package, suite[package])] == []


@pytest.mark.parametrize(
    ("changes", "failed"),
    [
        ({}, []),
        ({"torch": "2.11.0+cu130", "cuda-bindings": "12.9.11", "verl": "0.9.1"}, []),
        ({"torch": "2.17.0", "cuda-bindings": "13.6.0"}, ["cuda-bindings", "torch"]),
        ({"transformers": "5.9.0", "ray": None}, ["ray", "transformers"]),
        ({"trl": "1.17.1"}, ["trl"]),
        ({"ms-swift": "4.6.0", "trl": "0.29.1"}, []),
        ({"ms-swift": "4.5.3", "trl": "0.29.1"}, ["ms-swift"]),
    ],
)
def test_the_doctor_names_what_is_outside_its_range(pretend, changes, failed):
    pretend(changes)
    findings = {finding.name: finding for finding in check_versions()}
    assert [name for name, finding in findings.items() if finding.status == "FAILED"] == failed
    assert findings.keys() & versions.TRAINERS == changes.keys() & versions.TRAINERS
    for name in failed:
        assert findings[name].detail == (changes[name] or "not installed")
        assert f"pip install '{name}{versions.tested_ranges()[name]}'" in findings[name].remedy


@pytest.mark.parametrize(("version", "warnings"), [("1.21.2", 0), ("1.17.1", 1)])
def test_an_untested_trainer_draws_a_warning(pretend, caplog, version, warnings):
    pretend({"trl": version})
    with caplog.at_level(logging.WARNING):
        versions.warn_if_untested("trl")
    assert caplog.text.count(f"not been tested with trl {version}") == warnings


@pytest.mark.thorough
def test_a_transformers_that_cannot_be_imported_is_not_blamed_on_the_model(tiny, tmp_path):
    (tmp_path / "transformers.py").write_text("raise ValueError('no such kernel')")
    result = subprocess.run(
        [*ROLLOUT, "generate", f"model.path={tiny()}", "Hello"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
    )
    assert result.returncode == 2
    assert "error: transformers cannot be imported (ValueError: no such kernel)" in result.stderr
    assert f"'transformers[kernels]=={versions.installed_version('transformers')}'" in result.stderr
    assert "config.json" not in result.stderr


def test_the_doctor_names_a_transformers_that_cannot_be_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers.modeling_utils", None)
    [failure] = [finding for finding in check_versions() if finding.status == "FAILED"]
    assert "transformers cannot be imported" in failure.remedy


def test_no_pattern_repeats_a_group_possessively():
    """Python before 3.11.5, such as Debian 12's, matches those wrongly. An atomic group means the same."""
    sources = [path for package in ("rollout", "trainer_adapters") for path in (ROOT / package).rglob("*.py")]
    possessive = re.compile(r"(?<!\\)\)(?:[*+?]|\{[\d,]+\})\+")
    assert len(sources) > 100
    assert [path for path in sources if possessive.search(path.read_text())] == []
