"""`jit` imports Numba at the first call, uses its disk cache if possible, and tolerates cache failures."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import cvxcases

SCRIPT_SOURCE = """
import sys
from cvxcases._utils.jit import jit

@jit
def compute_square(x):
    return x * x

@jit
def compute_hypotenuse(a, b):
    return (compute_square(a) + compute_square(b)) ** 0.5

print("numba" in sys.modules, compute_hypotenuse(3.0, 4.0), len(compute_hypotenuse._dispatcher.stats.cache_hits))
"""


ROOT = Path(cvxcases.__file__).parents[1]
FILE_SIZE_LIMIT_SOURCE = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))  # large enough for the index file, but not for the data file
"""
CORRUPTIONS = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "reversed": lambda data: data[::-1],
}
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="redirects the user's cache with XDG_CACHE_HOME")


def count_cache_hits(script, stderr=None):
    """Run `script` in a new process, check its output, and return the number of Numba cache hits."""
    environment = {
        "XDG_CACHE_HOME": str(script),
        "NUMBA_CACHE_DIR": "",
        "PYTHONPATH": str(ROOT),
    }
    command = [sys.executable, "-B", "-W", "error", script]
    output = subprocess.check_output(command, env=os.environ | environment, text=True, stderr=stderr)
    was_imported, result, hit_count = output.split()
    assert was_imported == "False"
    assert result == "5.0"
    return int(hit_count)


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "loops.py"
    path.write_text(SCRIPT_SOURCE)
    return path


@pytest.mark.parametrize(("suffix", "corruption"), [("nbi", "empty"), ("nbc", "truncated"), ("nb?", "reversed")])
def test_corrupt_cache_is_recompiled_and_repaired(script, suffix, corruption):
    assert count_cache_hits(script) == 0
    for path in script.parent.glob(f"__pycache__/*.{suffix}"):
        path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    assert count_cache_hits(script) == 0
    assert count_cache_hits(script) == 1


def test_function_runs_without_cache_directory(script):
    (script.parent / "__pycache__").touch()  # unlike permissions, a file of that name also blocks the root user
    assert count_cache_hits(script) == 0


def capture_terminal_output(script):
    reader_fd, terminal_fd = os.openpty()
    with open(reader_fd, "rb", buffering=0) as reader, open(terminal_fd, "wb", buffering=0) as stderr:
        count_cache_hits(script, stderr)
        stderr.write(b"end")
        output = b""
        while not output.endswith(b"end"):
            output += reader.read(1000)
    return output.removesuffix(b"end").decode()


@pytest.mark.parametrize("has_cache", [True, False])
def test_compilation_notice_is_printed_once_on_a_terminal(script, has_cache):
    if not has_cache:
        (script.parent / "__pycache__").touch()
    assert capture_terminal_output(script).count("compiling") == 1
    assert capture_terminal_output(script).count("compiling") == (0 if has_cache else 1)


def test_compilation_notice_is_not_printed_without_a_terminal(script, capfd):
    assert count_cache_hits(script) == 0
    assert capfd.readouterr().err == ""


def test_function_runs_if_cache_write_fails(script):
    script.write_text(FILE_SIZE_LIMIT_SOURCE + SCRIPT_SOURCE)
    assert count_cache_hits(script) == 0
    assert not list(script.parent.glob("__pycache__/*.nbc"))
