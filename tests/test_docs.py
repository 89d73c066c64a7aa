"""Every Python example in the manual runs, and prints what the manual shows."""

import re
import shlex
import shutil
import warnings
from pathlib import Path

import pytest

import hatmatrix as hm
from hatmatrix.cli import main

ROOT = Path(__file__).parent.parent
PAGES = {
    page.name: page.read_text("utf-8")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
# A text block directly after a Python block is its output.
EXAMPLE = re.compile(r"^```python\n(.*?)^```(?:\s*^```text\n(.*?)^```)?", re.M | re.S)


@pytest.fixture(autouse=True)
def example_directory(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if EXAMPLE.search(text)])
def test_examples_run_in_order_and_print_documented_output(page, capsys):
    namespace = {"__name__": "example"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hm.HatmatrixWarning)
        for code, expected in EXAMPLE.findall(PAGES[page]):
            exec(compile(code, page, "exec"), namespace)
            assert expected in capsys.readouterr().out
    assert len(namespace) > 2


def test_readme_command_prints_documented_output(capsys):
    command = re.search(r"&& hatmatrix (.*)", PAGES["README.md"])[1]
    expected = re.search(r"^```text\n(.*?)^```", PAGES["README.md"], re.M | re.S)[1]
    assert main(shlex.split(command)) == 0
    assert capsys.readouterr().out == expected
