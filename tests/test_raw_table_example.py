"""The commands of examples/raw_table.sh price every held-out house, and the manual shows them."""

import re
import shlex
from pathlib import Path

import polars as pl

from hatmatrix.cli import main

ROOT = Path(__file__).parent.parent


def test_every_held_out_house_gets_a_price_and_a_calibrated_interval(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    script = (ROOT / "examples/raw_table.sh").read_text("utf-8")
    commands = script[script.index("hatmatrix fit") :]
    assert commands in (ROOT / "docs/raw-tables.md").read_text("utf-8")
    exec(re.search(r'python -c "(.*?)"', script, re.S)[1], {})
    for command in commands.replace("\\\n", "").splitlines():
        assert main(shlex.split(command)[1:]) == 0

    prices = pl.read_csv("prices.csv", columns=["price", "prediction", "lower", "upper"])
    assert len(prices.drop_nulls()) == len(prices) == 733
    coverage = prices.select(pl.col("price").is_between("lower", "upper").mean()).item()
    assert 0.88 <= coverage <= 0.92
    output = capsys.readouterr().out
    assert "733 rows scored" in output
    assert f"Coverage: {coverage:.1%}" in output
