"""The architecture rules: layered imports, no solver in trusted files, and certificates only from `verification/`.

The trusted files are those that the validity of a certificate depends on.
"""

import ast
import re
from fnmatch import fnmatch
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "cvxcases"
FILES = [path.relative_to(PACKAGE).as_posix() for path in sorted(PACKAGE.rglob("*.py"))]
# From the highest layer to the lowest. A file may import only from its own layer and from lower ones.
LAYERS = [
    "__init__.py",
    "estimators",
    "cases",
    "comparison",
    "duality",
    "solving",
    "refinement",
    "solvers",
    "verification",
    "canonicalization",
    "core",
    "_utils",
]
TRUSTED = [
    *("verification/*", "canonicalization/*", "core/*", "_utils/*", "cases/*/kkt.py", "cases/*/bounds.py"),
    *("cases/kernel/matrix.py", "cases/kernel/double_double.py", "cases/kernel/semidefinite.py"),
]
SOLVER_LIBRARIES = {"clarabel", "ecos", "highspy", "osqp", "piqp", "scs"}
SOLVER_METHODS = {"solve", "solve_via_data"}
# The fields of a certificate, of the report that it is built from, and of that report's bounds.
RESULT_FIELDS = {"ok", "claim", "lower", "upper", "gap", "scales", "kkt_scale", "checks", "stationarity"}


def iter_imported_names(file):
    """Yield each name that `file` imports, as a list of its dot-separated components."""
    for node in ast.walk(ast.parse((PACKAGE / file).read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def iter_imported_files(file):
    """Yield the files of the package that `file` imports from."""
    for package_name, *parts in iter_imported_names(file):
        if package_name == "cvxcases":
            stems = ["/".join(parts[:count]) for count in range(len(parts), -1, -1)]
            names = (name.lstrip("/") for stem in stems for name in (f"{stem}.py", f"{stem}/__init__.py"))
            yield next(name for name in names if name in FILES)


def get_layer_index(file):
    return LAYERS.index(file.split("/")[0])


def is_trusted(file):
    return any(fnmatch(file, pattern) for pattern in TRUSTED)


@pytest.mark.parametrize("file", FILES)
def test_file_imports_no_higher_layer(file):
    assert [
        imported_file
        for imported_file in iter_imported_files(file)
        if get_layer_index(imported_file) < get_layer_index(file)
    ] == []


@pytest.mark.parametrize("file", [file for file in FILES if is_trusted(file)])
def test_trusted_files_import_only_trusted_files(file):
    assert [imported_file for imported_file in iter_imported_files(file) if not is_trusted(imported_file)] == []


@pytest.mark.parametrize("file", [file for file in FILES if file != "canonicalization/internals.py"])
def test_only_one_file_imports_cvxpy_submodules(file):
    cvxpy_imports = [name for name in iter_imported_names(file) if name[0] == "cvxpy"]
    assert cvxpy_imports in ([], [["cvxpy"]])
    assert not (cvxpy_imports and file.startswith(("core/", "_utils/")))


def list_calls(source):
    """Return each callee, with the names of its keyword arguments."""
    calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
    return [(ast.unparse(call.func), {keyword.arg for keyword in call.keywords}) for call in calls]


def find_result_changes(source):
    """Return the calls that build a certificate or a report, or that replace one of their fields."""
    changes = []
    for callee, keywords in list_calls(source):
        builds_result = callee in (
            "Certificate",
            "OptimalityReport",
            "OptimalityReport.from_measurements",
            "BoundSummary",
        )
        replaces_field = callee.endswith("replace") and keywords & RESULT_FIELDS
        if builds_result or replaces_field or callee.endswith("__setattr__"):
            changes.append(callee)
    return changes


def find_private_accesses(source):
    """Return the private attributes of verification's classes that `source` uses on objects other than `self`."""
    private_names = set()
    for file in FILES:
        if file.startswith("verification/"):
            private_names |= set(re.findall(r"self\.(_[a-z]\w*)", (PACKAGE / file).read_text()))
    attributes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute))
    return [node.attr for node in attributes if node.attr in private_names and ast.unparse(node.value) != "self"]


@pytest.mark.parametrize("file", [file for file in FILES if is_trusted(file)])
def test_trusted_files_call_no_solver(file):
    assert not SOLVER_LIBRARIES & {name[0] for name in iter_imported_names(file)}
    callees = [callee for callee, _ in list_calls((PACKAGE / file).read_text()) if "linalg" not in callee]
    assert not SOLVER_METHODS & {callee.rpartition(".")[2] for callee in callees}


@pytest.mark.parametrize("file", [file for file in FILES if not file.startswith("verification/")])
def test_only_verification_builds_or_changes_a_certificate(file):
    source = (PACKAGE / file).read_text()
    # A case's trusted files may build their own report, provided that they import no certificate.
    handles_certificates = bool({"Certificate", "build_certificate"} & {name[-1] for name in iter_imported_names(file)})
    allowed_calls = (
        {"OptimalityReport.from_measurements", "replace"} if is_trusted(file) and not handles_certificates else set()
    )
    assert set(find_result_changes(source)) <= allowed_calls
    assert find_private_accesses(source) == []


@pytest.mark.parametrize(
    "source",
    ["Certificate(True, 'optimal', '')", "replace(c, ok=True)", "summary._replace(lower=0)", "bounds._upper = None"],
)
def test_layout_checks_detect_a_violation(source):
    assert find_result_changes(source) + find_private_accesses(source)
