"""Each example checks its own results."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[1].glob("examples/*.py")), ids=lambda path: path.stem)
def test_an_example_runs(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert "matches" in capsys.readouterr().out
