"""Lags follow the value of time within a unit. The oracle is a dictionary lookup."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hatmatrix as hm
from hatmatrix.cli import main
from hatmatrix.data.readers import verbatim

KEYS = {"time": "t", "panel": "id"}


def make_panel(unit_count=12, period_count=15, fraction=0.9, seed=0):
    rng, size = np.random.default_rng(seed), unit_count * period_count
    frame = pd.DataFrame(
        {
            "id": np.repeat([f"u{k}" for k in range(unit_count)], period_count),
            "t": np.tile(np.arange(period_count) + 2000, unit_count),
            "x": rng.lognormal(size=size),
            "g": rng.choice(list("abc"), size),
        }
    )
    frame["y"] = np.log(frame.x) + rng.normal(size=size)
    return frame.sample(frac=fraction, random_state=seed).reset_index(drop=True)


def look_up(frame, values, periods):
    known = dict(zip(zip(frame.id, frame.t, strict=True), values, strict=True))
    return pd.Series([known.get((i, t - periods)) for i, t in zip(frame.id, frame.t, strict=True)])


def assert_same_fit(actual, expected):
    assert actual.n == expected.n
    np.testing.assert_allclose([*actual.coef.values()], [*expected.coef.values()], atol=1e-9)
    np.testing.assert_allclose([*actual.se.values()], [*expected.se.values()], atol=1e-9)


def test_lags_equal_lookups_by_time(engine):
    d = make_panel()
    actual = hm.ols(
        "diff(y) ~ lag(y, 2:3) + lead(x) + diff(log(x), 2) + lag(C(g, ref='b')) + lag(x + y)",
        d,
        **KEYS,
    )
    d = d.assign(
        dy=d.y - look_up(d, d.y, 1),
        a=look_up(d, d.y, 2),
        b=look_up(d, d.y, 3),
        c=look_up(d, d.x, -1),
        e=np.log(d.x) - look_up(d, np.log(d.x), 2),
        f=look_up(d, d.g, 1),
        h=look_up(d, d.x + d.y, 1),
    )
    assert_same_fit(actual, hm.ols("dy ~ a + b + c + e + C(f, ref='b') + h", d, **KEYS))
    assert list(actual.coef)[1:] == [
        "lag(y, 2)", "lag(y, 3)", "lead(x, 1)", "diff(log(x), 2)", "lag(g, 1)[a]", "lag(g, 1)[c]",
        "lag(x + y, 1)",
    ]  # fmt: skip
    assert actual.coef["lead(x)"] == actual.coef["lag(x,-1)"]
    assert actual.inference().test("lag(y,2) = lag(y, 3)").p > 0


def test_a_lagged_transform_has_the_state_of_the_unlagged_column():
    d = make_panel()
    scaled = (d.x - d.x.mean()) / d.x.std()
    expected = hm.ols("y ~ z", d.assign(z=scaled - look_up(d, scaled, 1)), **KEYS)
    actual = hm.ols("y ~ diff(scale(x))", d, **KEYS)
    assert_same_fit(actual, expected)
    assert_same_fit(pickle.loads(pickle.dumps(actual)).refit(), expected)


def _extend_expression(inner):
    return st.one_of(
        st.tuples(st.sampled_from(["lag", "lead"]), inner, st.integers(-2, 2)),
        st.tuples(st.just("diff"), inner, st.integers(1, 2)),
        st.tuples(st.just("asinh"), inner),
        st.tuples(st.sampled_from("+*"), inner, inner),
    )


def _evaluate(tree, frame):
    """Return the text and the values. `frame` has a row for every time, NaN in the gaps."""
    if isinstance(tree, str):
        return tree, frame[tree]
    text, values = _evaluate(tree[1], frame)
    if tree[0] == "asinh":
        return f"asinh({text})", np.arcsinh(values)
    if tree[0] in "+*":
        other, more = _evaluate(tree[2], frame)
        return f"({text} {tree[0]} {other})", values + more if tree[0] == "+" else values * more
    shifted = values.groupby(frame.id).shift(-tree[2] if tree[0] == "lead" else tree[2])
    return f"{tree[0]}({text}, {tree[2]})", values - shifted if tree[0] == "diff" else shifted


@settings(max_examples=60)
@given(st.recursive(st.sampled_from("xy"), _extend_expression, max_leaves=3), st.integers(0, 3))
def test_nested_shifts_equal_those_of_a_complete_sorted_panel(tree, seed):
    d = make_panel(3, 40, 0.97, seed).assign(w=lambda d: np.sin(d.index))
    index = pd.MultiIndex.from_product([d.id.unique(), range(1970, 2070)], names=["id", "t"])
    complete = d.set_index(["id", "t"]).reindex(index).reset_index()
    text, values = _evaluate(tree, complete)
    complete["z"] = values
    expected = hm.ols("w ~ offset(z)", complete, cov="HC0")
    actual = hm.ols(f"w ~ offset({text})", d, cov="HC0", **KEYS)
    assert_same_fit(actual, expected)


def test_files_and_dask_partitions_change_nothing(tmp_path):
    dd = pytest.importorskip("dask.dataframe")
    d, formula = make_panel(), "y ~ lag(y) + lag(g) + lead(x)"
    expected = hm.ols(formula, d, **KEYS)
    for k in range(3):
        d.iloc[k::3].to_csv(tmp_path / f"{k}.csv", index=False)
    for data in (tmp_path, dd.from_pandas(d, npartitions=4), pl.from_pandas(d).lazy()):
        assert_same_fit(hm.ols(formula, data, **KEYS), expected)


def test_units_that_are_out_of_phase_have_lags():
    d = make_panel()
    staggered = d.assign(t=d.t * 2 + (d.id > "u4"))
    assert_same_fit(hm.ols("y ~ lag(x)", staggered, **KEYS), hm.ols("y ~ lag(x)", d, **KEYS))


def test_a_repeated_time_is_an_error_only_with_lags():
    d = make_panel()
    d.loc[40, ["id", "t"]] = d.loc[7, ["id", "t"]]
    assert hm.ols("y ~ x", d, **KEYS).n == len(d)
    with pytest.raises(hm.DataError, match=rf"{d.t[7]} for 'id' = '{d.id[7]}'.*row 7 .*row 40 "):
        hm.ols("y ~ lag(x)", d, **KEYS)
    with pytest.raises(hm.DataError, match="pass panel="):
        hm.ols("y ~ lag(x)", d, time="t")


@pytest.mark.parametrize(
    ("formula", "pattern"),
    [
        ("y ~ lag(x, 1.5)", "must be an integer"),
        ("y ~ lag(x, t)", "must be an integer"),
        ("lag(y, 1:2) ~ x", "several lags"),
        ("y ~ I(lag(x, 1:2) * lag(y, 1:2))", "two ranges"),
        ("y ~ lag(3)", "must name a column"),
        ("y ~ diff(x, 0)", "1 or more"),
        ("y ~ diff(x, differences = 50)", "nested too deeply|nests more"),
        ("y ~ lag(x, 1:100000)", "more than 2,000 lags"),
        ("y ~ lag(xx)", "no column 'xx'"),
        ("y ~ lag(x, 20)", "Check time= and panel="),
    ],
)
def test_invalid_lags_are_explained(formula, pattern):
    with pytest.raises(hm.HatmatrixError, match=pattern):
        hm.ols(formula, make_panel(), **KEYS)


def test_lags_need_a_time_index():
    d = make_panel(1, 40)
    with pytest.raises(hm.FormulaError, match="Pass time="):
        hm.ols("y ~ lag(x)", d)
    assert_same_fit(hm.ols("y ~ lag(x)", d, cov=hm.HAC("t")), hm.ols("y ~ lag(x)", d, time="t"))
    assert hm.gls("y ~ lag(x)", d, hm.AR1("t")).n == look_up(d, d.x, 1).count()


def test_new_rows_find_lags_among_themselves_and_in_the_history(tmp_path, monkeypatch):
    d = make_panel(fraction=1.0)
    d = d[(d.id != "u0") | (d.t > 2011)].reset_index(drop=True)
    is_new = d.t > 2011
    fit = hm.ols("y ~ lag(y, 2) + diff(x) + lag(g)", d[~is_new], **KEYS)
    g, b = look_up(d, d.g, 1), fit.coef
    expected = (
        b["Intercept"]
        + b["lag(y, 2)"] * look_up(d, d.y, 2)
        + b["diff(x)"] * (d.x - look_up(d, d.x, 1))
        + g.map({"a": 0, "b": b["lag(g, 1)[b]"], "c": b["lag(g, 1)[c]"]})
    )[is_new]
    fit.save(model := tmp_path / "model.json")
    for predictor in (fit, hm.load(model)):
        # The mean is the regression alone, with no forecast of the residuals.
        actual = predictor.predict(d[is_new], interval="mean")
        np.testing.assert_allclose(actual.prediction, expected)
        assert list(actual.flag == "missing") == list(expected.isna())
    assert str(d.y[d.t == 2009].iloc[0])[:12] not in model.read_text()

    iter_batch_pairs = verbatim.iter_batch_pairs

    def iter_small_batches(*arguments):
        for raw, inputs in iter_batch_pairs(*arguments):
            yield from zip(raw.iter_slices(5), inputs.iter_slices(5), strict=True)

    monkeypatch.setattr(verbatim, "iter_batch_pairs", iter_small_batches)
    d[is_new].to_csv(tmp_path / "new.csv", index=False)
    output = tmp_path / "out.csv"
    arguments = [str(model), str(tmp_path / "new.csv"), "--interval=mean", f"--output={output}"]
    assert main(["predict", *arguments]) == 0
    np.testing.assert_allclose(pd.read_csv(output).prediction, expected)


def test_scenarios_may_repeat_a_time_unless_a_lag_is_ambiguous():
    fit = hm.ols("y ~ x + lag(x)", make_panel(fraction=1.0), **KEYS)
    scenarios = {"id": ["u1"] * 3, "t": [2015] * 3, "x": [1.0, 2.0, 3.0]}
    np.testing.assert_allclose(np.diff(fit.predict(scenarios)["prediction"]), fit.coef["x"])
    with pytest.raises(hm.DataError, match=r"row 0 .*row 1 "):
        fit.predict(scenarios | {"t": [2015, 2015, 2016]})
    with pytest.raises(hm.DataError, match="looked up by 't'"):
        fit.predict({"x": [1.0], "id": ["u1"]})


def test_folds_keep_the_lags_of_the_full_data(tmp_path):
    d = make_panel(period_count=25)
    d["z"] = look_up(d, d.x, 1)
    d["y"] = np.log(d.z) * 3 + d.y
    d = d.assign(y=d.y.fillna(0.0))
    lagged, plain = (hm.compare(f"y ~ {x}", d, ["linear", "knn"], **KEYS) for x in ("lag(x)", "z"))
    np.testing.assert_allclose(lagged.to_frame().rmse, plain.to_frame().rmse)
    fit, expected = lagged.fits["Linear"], plain.fits["Linear"]
    suggestion = fit.check().suggestion
    assert suggestion.formula == expected.check().suggestion.formula.replace("z", "lag(x, 1)")
    assert fit.refit(formula=suggestion.formula).cv_rmse < fit.cv_rmse
    rows = d.dropna().head(2)
    np.testing.assert_allclose(fit.explain(rows)["lag(x, 1)"], expected.explain(rows)["z"])
    assert fit.plot("lag(x, 1)").axes[0].get_xlabel() == "lag(x, 1)"
    hm.report(fit, tmp_path / "report.html")
    assert "lag(x, 1)" in (tmp_path / "report.html").read_text()


def test_evaluate_finds_the_lags_of_the_response_and_the_terms():
    d = make_panel(fraction=1.0)
    fit = hm.ols("diff(y) ~ lag(x)", d[d.t < 2012], **KEYS)
    residuals = (fit.predict(d).prediction - d.y + look_up(d, d.y, 1))[d.t < 2012]
    assert fit.evaluate(d[d.t < 2012]).bias == pytest.approx(residuals.mean(), abs=1e-9)
    assert fit.evaluate(d[d.t >= 2012]).n == 36
    contrast = fit.estimate_contrast("2 * `lag(x,1)`").to_frame()
    assert contrast.estimate[0] == pytest.approx(2 * fit.coef["lag(x, 1)"])


def test_refit_computes_the_lags_that_it_needs():
    d = make_panel().assign(s=lambda d: -d.t)
    fit = hm.ols("y ~ lag(x)", d, **KEYS)
    assert_same_fit(fit.refit(formula="y ~ lag(x, 1:2)"), hm.ols("y ~ lag(x, 1:2)", d, **KEYS))
    assert_same_fit(fit.refit(time="s"), hm.ols("y ~ lead(x)", d, **KEYS))
