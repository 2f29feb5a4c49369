"""Every public name has a complete numpydoc docstring, and Sphinx builds the reference without a warning."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest
from numpydoc.validate import validate

import cvxcases
from cvxcases import estimators

ROOT = Path(__file__).parent.parent
# No docstring; an unknown section; parameters that are missing, unknown or not described; no Returns section.
REQUIRED_CHECKS = {"GL08", "GL06", "PR01", "PR02", "PR07", "RT01"}


def list_public_names():
    names = []
    for module in (cvxcases, estimators):
        for name in module.__all__:
            names.append(f"{module.__name__}.{name}")
            member = getattr(module, name)
            if inspect.isclass(member):
                names += [f"{module.__name__}.{name}.{method}" for method in list_own_methods(member)]
    return names


def list_own_methods(cls):
    methods = inspect.getmembers(cls, lambda member: inspect.isfunction(member) or isinstance(member, property))
    return [
        name
        for name, method in methods
        if not name.startswith("_")
        and getattr(getattr(method, "fget", method), "__module__", "").startswith("cvxcases")
    ]


@pytest.mark.parametrize("name", list_public_names())
def test_docstring_has_numpydoc_sections(name):
    report = validate(name)
    checks = REQUIRED_CHECKS
    if "\nAttributes\n---" in report["docstring"]:  # a result, whose constructor users do not call
        checks = checks - {"PR01"}
    assert [message for code, message in report["errors"] if code in checks] == []


def test_reference_builds_without_warnings(tmp_path):
    subprocess.run([sys.executable, "-m", "sphinx", "-q", "-W", ROOT / "docs/api", tmp_path], check=True)
    page = (tmp_path / "index.html").read_text()
    assert [name for name in cvxcases.__all__ if f'id="cvxcases.{name}"' not in page] == []


def test_version_is_the_latest_in_the_changelog():
    headings = [line for line in (ROOT / "CHANGELOG.md").read_text().splitlines() if line.startswith("## ")]
    assert headings[0] == f"## {cvxcases.__version__}"
