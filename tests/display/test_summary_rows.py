import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hatmatrix as hm
from hatmatrix.display.coefficients import TermSpan, select_coefficient_rows


def list_printed_names(summary):
    return [row[0] for row in summary.table[1:] if len(row) > 1]


@pytest.mark.parametrize("term", ["i(event, ref=c(-1, -1000))", "treated:x", "ns(x, 8)"])
def test_dummies_do_not_displace_the_terms_of_interest(panel, term):
    data = panel.with_columns(**{f"f{k}": np.arange(480) // (k + 2) % 7 for k in range(9)})
    dummies = " + ".join(f"C({name})" for name in ["unit", "year", *(f"f{k}" for k in range(9))])
    fit = hm.ols(f"y ~ {dummies} + {term}", data, cov="classical")
    expected = {name for name in fit.coef if not name.startswith(("unit", "year", "f"))}
    assert expected <= set(list_printed_names(fit.summary()))


def test_max_rows_sets_the_row_count(panel):
    fit = hm.ols("y ~ C(unit) + x", panel)
    assert list_printed_names(fit.summary(max_rows=100)) == list(fit.coef)
    assert list_printed_names(fit.summary(max_rows=3)) == ["Intercept", "unit[1]", "x"]
    with pytest.raises(hm.OptionError, match="max_rows"):
        fit.summary(max_rows=0)


@settings(derandomize=True, max_examples=60)
@given(st.lists(st.tuples(st.integers(1, 80), st.booleans()), max_size=12), st.integers(1, 99))
def test_every_coefficient_is_shown_or_counted(shapes, max_rows):
    terms, start = [], 0
    for k, (width, is_dummies) in enumerate(shapes):
        terms.append(TermSpan(f"t{k}", range(start, start := start + width), is_dummies))
    rows = select_coefficient_rows(terms, max_rows)
    shown = [row for row in rows if isinstance(row, int)]
    omitted = sum(int(row.split()[2]) for row in rows if isinstance(row, str))
    assert shown == sorted(set(shown))
    assert (len(shown), len(shown) + omitted) == (min(max_rows, start), start)


def test_long_names_are_complete_and_html_has_inline_styles(wages):
    name = "the_number_of_years_since_the_first_full_time_job_began"
    fit = hm.ols(f"wage ~ {name} + k", wages.rename({"x": name}))
    assert name in str(fit).splitlines()
    assert max(map(len, str(fit).splitlines())) <= 88
    assert fit._repr_html_().count("<td") == fit._repr_html_().count('<td style="padding')
