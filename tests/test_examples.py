"""The code in the README, the manual and the notebooks runs as it stands."""

import json
import re
import shlex

import matplotlib
import pytest
from matplotlib import pyplot
from sklearn.datasets import load_diabetes

from tests.helpers import ROOT
from tnlib.cli import main

matplotlib.use("agg")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TNLIB_QUICK", "1")
    yield
    pyplot.close("all")


def run(blocks):
    namespace = {"__name__": "__main__"}
    for block in blocks:
        exec(block, namespace)
    assert {"tn", "tk"} & namespace.keys()


def blocks_of(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL
    )


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks_of(page, "python")], ids=lambda page: page.name
)
def test_python_examples(page):
    run(blocks_of(page, "python"))


def test_command_examples():
    table = load_diabetes(as_frame=True).frame.rename(columns={"target": "progression"}) / 7
    table[:30].to_csv("table.csv", index=False)
    table[100:].to_csv("new.csv", index=False)
    lines = [
        line for page in PAGES for block in blocks_of(page, "sh") for line in block.splitlines()
    ]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("tnlib ")]
    assert commands
    assert [main(command) for command in commands] == [0] * len(commands)


@pytest.mark.parametrize(
    "path", sorted((ROOT / "tutorials").glob("*.ipynb")), ids=lambda path: path.stem
)
def test_notebooks_in_quick_mode(path):
    cells = [
        cell for cell in json.loads(path.read_text("utf-8"))["cells"] if cell["cell_type"] == "code"
    ]
    run(["".join(cell["source"]) for cell in cells])
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
