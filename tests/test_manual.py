"""The manual's links, and the parts of it that are generated."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("page", ["onnx.md", "stablehlo.md", "pytorch-operators.md"])
def test_the_table_of_ops_is_current(page):
    """The rows from ONNX's function bodies on depend on the installed onnx package."""
    tables = runpy.run_path(str(ROOT / "suites" / "op_tables.py"))
    texts = tables["current"](page), (tables["DOCS"] / page).read_text()
    expected, found = (text.partition("| By ONNX's function body")[0] for text in texts)
    assert found == expected, "run suites/op_tables.py"


def test_the_chart_shows_the_headline_figures():
    chart = runpy.run_path(str(ROOT / "benchmarks" / "chart.py"))
    assert chart["CHART"].read_text() == chart["draw"](), "run python -m benchmarks.chart"


def test_every_link_leads_to_a_page_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / path if path else page
            assert linked.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors(linked), f"{page.name} links to {path}#{anchor}"
