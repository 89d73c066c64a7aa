import pytest

import hatmatrix as hm


def test_table_has_a_column_for_each_fit(table_b):
    fits = [hm.ols("y ~ x", table_b, cov="classical"), hm.ols("y ~ x + w", table_b)]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in hm.table(fits).split("\n")]
    assert rows[0] == ["", "(1)", "(2)"]
    index = [row[0] for row in rows].index("x")
    assert rows[index][1:] == ["1.012", f"{fits[1].coef['x']:#.4g}"]
    assert rows[index + 1] == ["", *(f"({fit.se['x']:#.4g})" for fit in fits)]
    assert rows[index + 2][:2] == ["w", ""]
    assert rows[-1] == ["Standard errors", "classical", "HC3"]


def test_names_are_escaped(table_b):
    name = r"[a|b]_<i>50% $\input"
    fit = hm.ols("y ~ .", {name: table_b["x"], "y": table_b["y"]})
    assert r"[a\|b]\_\<i\>50% \$\\input" in hm.table(fit)
    assert r"a_b[c]\(d)" in hm.table({"a_b[c](d)": fit})
    latex = hm.table({"R&D": fit}, "LaTeX")
    assert latex.startswith(r"\begin{tabular}{lr}")
    assert r"R\&D" in latex
    assert r" {}[a|b]\_\ensuremath{<}i\ensuremath{>}50\% \$\textbackslash{}input" in latex


def test_invalid_arguments_raise_option_error(table_b):
    with pytest.raises(hm.OptionError, match="Did you mean 'latex'"):
        hm.table(hm.ols("y ~ x", table_b), "latx")
    with pytest.raises(hm.OptionError, match="have coefficients"):
        hm.table([hm.smooth("y ~ x", table_b, hm.Constant())])
