from xml.etree import ElementTree

import numpy as np
import pytest

import hatmatrix as hm

EVENT_STUDY = "y ~ i(event, ref=c(-1, -1000)) | unit + year"


def parse_rows(text):
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    return {row[0]: row[1:] for row in cells[2:] if row and row[0]}


def test_fixed_effects_take_one_row_each(panel):
    dummies = hm.ols("y ~ treated + x + C(unit) + C(year)", panel, cov=hm.Cluster("unit"))
    text = hm.table([dummies, hm.ols("y ~ treated + x | unit", panel, weights="w")])
    rows = parse_rows(text)
    assert len(text.splitlines()) == 15
    assert rows["unit fixed effects"] == ["Yes", "Yes"]
    assert rows["year fixed effects"] == ["Yes", "No"]
    assert (rows["Weights"], rows["Clusters"]) == (["", "w"], ["40", "40"])
    assert "year[2003]" in parse_rows(hm.table(dummies, keep="C(year)"))


def test_sole_wide_factor_is_shown(panel):
    assert "unit[39]" in parse_rows(hm.table(hm.ols("y ~ C(unit)", panel)))


def test_keep_orders_drop_removes_and_labels_rename(wages):
    fit = hm.ols("log(wage) ~ x * g + k", wages)
    labels = {"x": "Age", "g[b]": "Urban", "log(wage)": "Pay", "n": "N"}
    text = hm.table(fit, keep=["g:x", "k", "g"], drop="g[c]", labels=labels, statistics=["n"])
    expected = ["Response", "Age:Urban", "Age:g[c]", "k", "Urban", "N", "Standard errors"]
    assert list(parse_rows(text)) == expected
    assert parse_rows(text)["Response"] == ["Pay"]
    with pytest.raises(hm.OptionError, match=r"keep names 'kk'.*Did you mean 'k'"):
        hm.table(fit, keep="kk")


def test_stars_follow_p_values_and_decimals_are_fixed(wages):
    fit = hm.ols("log(wage) ~ x * g + k", wages)
    rows = parse_rows(hm.table(fit, stars=[0.01, 0.5], decimals=2, statistics=["r2"]))
    for term, estimate, p in fit.to_frame()["term", "estimate", "p"].rows():
        assert rows[term] == [f"{estimate:z.2f}" + "*" * ((p < 0.5) + (p < 0.01))]
    assert rows["R²"] == [f"{fit.r2:.2f}"]
    for options in ({"digits": 3, "decimals": 2}, {"stars": [5]}, {"statistics": ["aicc"]}):
        with pytest.raises(hm.OptionError):
            hm.table(fit, **options)


def test_html_table_takes_inference_and_estimates_and_is_escaped(wages):
    fit = hm.ols("log(wage) ~ x * g", wages)
    results = {"<b>": fit.inference("HC0"), "Average": fit.estimate_effects("x")}
    root = ElementTree.fromstring(hm.table(results, "html", keep="x", decimals=6))
    rows = [["".join(cell.itertext()) for cell in row] for row in root]
    assert rows[0] == ["", "<b>", "Average"]
    expected = results["<b>"].se["x"], results["Average"].to_frame()["se"][0]
    assert rows[3][1:] == [f"({se:.6f})" for se in expected]
    assert rows[-1] == ["Standard errors", "HC0", "HC3"]


def test_event_study_is_in_time_order_with_its_reference_at_zero(panel):
    fit = hm.ols(EVENT_STUDY, panel)
    (axes,) = hm.plot_coefficients(fit).axes
    times, values = axes.lines[-1].get_data()
    np.testing.assert_array_equal(times, range(-6, 6))
    np.testing.assert_allclose(values, [fit.coef.get(f"event[{t}]", 0) for t in range(-6, 6)])
    assert values[5] == 0


def test_coefficient_plot_draws_each_interval_of_each_fit(wages):
    fits = {"Short": hm.ols("wage ~ x", wages), "Long": hm.ols("wage ~ x + k", wages)}
    (axes,) = hm.plot_coefficients(fits, level=0.8).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["x", "k"]
    assert [text.get_text() for text in axes.get_legend().get_texts()] == list(fits)
    bars = [s[:, 0] for c in axes.collections for s in getattr(c, "get_segments", list)()]
    expected = [fit.to_frame(0.8)["lower", "upper"].to_numpy()[1:] for fit in fits.values()]
    np.testing.assert_allclose(bars, np.vstack(expected))
