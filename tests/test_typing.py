"""The type annotations accept the supported input types, and reject invalid arguments and misspelled attributes."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

VALID_CALLS = [
    'cc.svm_primal([[0.0], [1]], ["no", "yes"], 0.5)',
    "cc.enclosing_ball(np.eye(3), [1, 2, 3]).result.center",
    "cc.dro_cross_entropy([0, 1, 2], 0.2, labels=1).result.p",
    "cc.dual_norm_socp([np.ones(2)], (1.0,), np.float64(1)).result.x",
]
INVALID_CALLS = [
    'cc.svm_primal("nonsense", None)',
    'cc.enclosing_ball(np.eye(3), "big")',
    'cc.dro_cross_entropy("nonsense", 0.2)',
    "cc.dual_norm_socp(np.eye(2), [1, 2], None)",
    "cc.enclosing_ball(np.eye(3)).result.centre",
]


def test_mypy_rejects_exactly_the_invalid_calls(tmp_path):
    pytest.importorskip("mypy")
    lines = ["import numpy as np, cvxcases as cc", *VALID_CALLS, *INVALID_CALLS]
    (tmp_path / "calls.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", tmp_path / "calls.py"]
    report = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent.parent).stdout
    error_line_numbers = re.findall(r"calls.py:(\d+): error", report)
    rejected_calls = {lines[int(line_number) - 1] for line_number in error_line_numbers}
    assert rejected_calls == set(INVALID_CALLS), report
