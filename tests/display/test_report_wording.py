import html
import re

import numpy as np
import pytest

import hatmatrix as hm
from hatmatrix.report import svg_renderer
from hatmatrix.report.units import ResponseUnits


@pytest.fixture
def read_report(tmp_path, monkeypatch):
    """Return a function from a fit to the text of its report, without drawing the plots."""
    image = b'<svg width="1pt" height="1pt"/>'
    monkeypatch.setattr(svg_renderer, "render_svg", lambda _: image)

    def read(fit, smoothers=("linear",)):
        hm.report(fit, tmp_path / "page.html", smoothers=smoothers)
        text = re.sub("<[^>]*>", "", (tmp_path / "page.html").read_text("utf-8"))
        return html.unescape(" ".join(text.split()))

    return read


def test_logarithm_is_reported_in_percent(wages, read_report):
    fit = hm.ols("log10(wage) ~ x * g + k", wages)
    text = read_report(fit)
    assert "Predicting wage" in text
    assert f"typically off by {100 * (10**fit.cv_rmse - 1):.1f}%" in text
    assert f"+{100 * (10 ** fit.coef['k'] - 1):#.3g}%" in text


@pytest.mark.parametrize(
    ("response", "derivative"),
    [
        ("sqrt(wage)", lambda median: 2 * np.sqrt(median)),
        ("log(wage + 5)", lambda median: median + 5),
        ("I(1 / wage)", lambda median: -(median**2)),
        ("I(wage / 100)", lambda median: 100),
    ],
)
def test_other_transforms_are_inverted_at_the_median(wages, response, derivative):
    units = ResponseUnits(hm.ols(f"{response} ~ x", wages[:299]))
    assert units.slope == pytest.approx(derivative(wages[:299]["wage"].median()), rel=1e-6)
    assert units.format_bias(0.001).startswith("too low" if units.slope > 0 else "too high")


def test_better_smoother_replaces_the_verdict_that_nothing_is_missed(read_report):
    rng = np.random.default_rng(0)
    data = {"X": rng.normal(size=(120, 60)), "y": rng.normal(size=120)}
    fit = hm.ols("y ~ X", data)
    assert not fit.check().faults
    text = read_report(fit, ["ridge"])
    assert "misses anything" not in text
    assert re.findall(r"Recommendation: [^.]*", text) == ["Recommendation: use the method Ridge"]


def test_suggested_formula_keeps_the_dot_and_is_the_only_advice(read_report):
    x, z, error = np.random.default_rng(0).normal(size=(3, 300))
    fit = hm.ols("y ~ .", {"x": x, "z": z, "y": x**2 + z + error})
    assert fit.check().formula == "y ~ . + I(x^2)"
    text = read_report(fit, ["spline"])
    assert re.findall(r"Recommendation: [^.]*", text) == ["Recommendation: add I(x^2)"]
    assert "Use Spline" not in text


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + treated | unit + year", {}),
        ("y ~ lag(y, 1) + x", {"time": "year", "panel": "unit"}),
        ("y ~ x + incomplete", {"missing": "impute"}),
        ("y ~ x", {"sampling_weights": "w"}),
    ],
)
def test_report_measures_coverage_and_repeats_the_options(panel, formula, options, read_report):
    data = panel.with_columns(incomplete=np.where(panel["w"] < 1.2, np.nan, panel["w"]))
    text = read_report(hm.ols(formula, data, **options))
    assert "not measured" not in text
    assert ("No comparison was made" in text) == ("|" in formula)
    assert all(f"{name}={value!r}" in text for name, value in options.items())
