"""The commands in the manual run, and so do its examples for Dask."""

import os
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from hatmatrix.cli import main, options

ROOT = Path(__file__).parents[2]
BLOCKS = {
    page.name: re.findall(r"^```(sh|py|python)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
PAGES = [
    page
    for page, blocks in BLOCKS.items()
    if any(kind == "sh" and re.search("(^|&& )hatmatrix ", code, re.M) for kind, code in blocks)
    and page != "raw-tables.md"  # test_raw_table_example.py writes its input and runs its commands
]


@pytest.mark.parametrize("page", PAGES)
def test_page_commands_run_in_order(page, request, tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    # On other pages the Python examples write no input of a command, and test_docs.py runs them.
    writes_input = any(".to_csv(" in code for _, code in BLOCKS[page])
    on_dask = any("SCHEDULER" in code for _, code in BLOCKS[page])
    if on_dask:
        monkeypatch.setenv("SCHEDULER", request.getfixturevalue("client").scheduler.address)
        monkeypatch.setattr(options, "atexit", SimpleNamespace(register=request.addfinalizer))
    namespace = {}
    for kind, code in BLOCKS[page]:
        if kind != "sh" and (on_dask or writes_input):
            exec(code, namespace)
        for command in re.split("\n|&&", code.replace("\\\n", "")) if kind == "sh" else ():
            first, *words = shlex.split(os.path.expandvars(command), comments=True) or [""]
            if first == "hatmatrix":
                assert main(words) == 0, capsys.readouterr().err
            elif "=" in first and not words:
                monkeypatch.setenv(*first.split("=", 1))
    assert capsys.readouterr().out
