"""The parts of the manual that are generated."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["onnx.md", "stablehlo.md", "pytorch-operators.md"])
def test_the_table_of_ops_is_current(page):
    """The rows from ONNX's function bodies on depend on the installed onnx package."""
    tables = runpy.run_path(str(Path(__file__).parent.parent / "suites" / "op_tables.py"))
    texts = tables["current"](page), (tables["DOCS"] / page).read_text()
    expected, found = (text.partition("| By ONNX's function body")[0] for text in texts)
    assert found == expected, "run suites/op_tables.py"
