"""On a terminal, `hatmatrix explain` works out only the rows that it shows."""

import pytest

import hatmatrix as hm
from hatmatrix.cli import main


@pytest.mark.parametrize("formula", ["y ~ x + g", "y ~ 1"])
@pytest.mark.parametrize("large", [False, True])
def test_output_is_limited_to_the_first_20_rows(formula, large, frame, tmp_path, capsys, request):
    hm.ols(formula, frame).save(tmp_path / "m.json", include_data=True)
    if large:
        request.getfixturevalue("streamed")

    def run_explain(rows):
        rows.write_csv(tmp_path / "new.csv")
        assert main(["explain", str(tmp_path / "m.json"), str(tmp_path / "new.csv")]) == 0
        return capsys.readouterr().out

    assert (
        run_explain(frame)
        == run_explain(frame[:20]) + "\n... and 2,980 more rows. --json gives them all.\n"
    )
    assert run_explain(frame[:0]).strip() == ""
