"""Every example script runs, every Python block in the docs prints its documented output, and every link resolves."""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MANUAL_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ALL_PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE_SCRIPTS = sorted(ROOT.glob("examples/*.py"))
PICTURE_SCRIPTS = sorted(set(ROOT.glob("examples/pictures/*.py")) - {ROOT / "examples/pictures/figure_setup.py"})

PYTHON_BLOCK_WITH_OUTPUT = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)
FENCED_BLOCK = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)
INLINE_CODE = re.compile(r"`[^`\n]*`")
HEADING = re.compile(r"^#{1,6} +(.+?) *$", re.MULTILINE)
LINK = re.compile(r"\[([^\[\]]*)\]\(([^()\s]+)\)")  # the groups are the text and the target
URL_SCHEME = re.compile(r"[a-z]+:")


def run_script(script, *arguments):
    """Run `script` in a new interpreter, and return its standard output."""
    process = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def normalize_output(output):
    """Return the words of `output`, without the digits that differ between machines.

    Those are residuals at the level of rounding errors, and all decimals after the sixth.
    """
    return re.sub(r"\d\.\de[-+]\d+|(?<=\.\d{6})\d+", "#", output).split()


def read_without_fenced_blocks(page):
    return FENCED_BLOCK.sub("", page.read_text(encoding="utf-8"))


def list_heading_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`.

    An anchor is the heading's text in lowercase, with hyphens for spaces, and with no punctuation other than hyphens
    and underscores. Repeats of an anchor get the suffixes -1, -2 and so on.
    """
    anchors = []
    repeat_counts = Counter()
    for heading in HEADING.findall(read_without_fenced_blocks(page)):
        text = LINK.sub(r"\1", heading)
        anchor = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
        anchors.append(f"{anchor}-{repeat_counts[anchor]}" if repeat_counts[anchor] else anchor)
        repeat_counts[anchor] += 1
    return anchors


def find_broken_links(page):
    """Return the targets of the relative links in `page` whose file or heading does not exist."""
    broken_links = []
    for _, target in LINK.findall(INLINE_CODE.sub("", read_without_fenced_blocks(page))):
        if URL_SCHEME.match(target):
            continue
        relative_path, _, anchor = target.partition("#")
        path = page.parent / relative_path if relative_path else page
        has_anchor = bool(anchor) and path.suffix == ".md"
        if not path.exists() or (has_anchor and anchor not in list_heading_anchors(path)):
            broken_links.append(target)
    return broken_links


@pytest.mark.parametrize("script", EXAMPLE_SCRIPTS, ids=lambda path: path.stem)
def test_example_prints_certified_result(script):
    output = run_script(script)
    assert re.search("^Certified|yes$", output, re.MULTILINE)
    assert ("NOT certified" in output) == (script.stem == "wrong_optimal")


@pytest.mark.parametrize("script", PICTURE_SCRIPTS, ids=lambda path: path.stem)
def test_picture_script_writes_image(script, tmp_path):
    run_script(script, tmp_path)
    assert (tmp_path / f"{script.stem}.png").stat().st_size > 10_000


@pytest.mark.skipif(sys.platform == "win32", reason="the benchmarks require the resource module and fork")
def test_benchmark_script_writes_report_without_failures(tmp_path):
    run_script(ROOT / "examples/benchmarks/report.py", tmp_path, "--quick")
    report = (tmp_path / "benchmarks.md").read_text()
    assert "SVM" in report
    assert "failed" not in report
    assert "crashed" not in report


@pytest.mark.parametrize("page", MANUAL_PAGES, ids=lambda path: path.stem)
def test_page_prints_documented_output(page, capsys):
    namespace = {}
    for code, expected_output in PYTHON_BLOCK_WITH_OUTPUT.findall(page.read_text(encoding="utf-8")):
        exec(code, namespace)
        assert normalize_output(capsys.readouterr().out) == normalize_output(expected_output)


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda path: path.stem)
def test_page_has_no_broken_links(page):
    assert find_broken_links(page) == []


def test_heading_anchors_follow_github_rules(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# Slater's condition\n"
        "## Rounding (`core/rounding.py`)\n"
        "## Soft-margin [SVM](svm.md), `time_limit` & more\n"
        "```python\n# a comment\n```\n"
        "## Limits\n"
        "### Limits\n"
    )
    assert list_heading_anchors(page) == [
        "slaters-condition",
        "rounding-coreroundingpy",
        "soft-margin-svm-time_limit--more",
        "limits",
        "limits-1",
    ]


def test_link_check_reports_missing_files_and_headings(tmp_path):
    (tmp_path / "other.md").write_text("# Other page\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Title\n"
        "[valid](#title), [`valid`](other.md), [also\nvalid](other.md#other-page), [external](https://example.org)\n"
        "`blocks[0](x)` is code.\n"
        "[broken](#other-page), [broken\nlink](other.md#title), ![broken](missing.png)\n"
    )
    assert find_broken_links(page) == ["#other-page", "other.md#title", "missing.png"]
