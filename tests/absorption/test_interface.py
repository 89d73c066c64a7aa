"""What a user does with an absorbed fit: its sources, tables, flags, files and errors."""

import pickle
import tracemalloc

import numpy as np
import polars as pl
import pytest
from absorption.panels import get_slope_table, make_panel
from numpy.testing import assert_allclose

import hatmatrix as hm
from hatmatrix.cli import main
from hatmatrix.linear.absorption import cells, solver

DATA = make_panel()
FORMULA = "y ~ x + z | worker + firm + year"
NAMED = DATA.with_columns(pl.format("w{}", "worker").alias("worker"), pl.col("firm") * 10**15)


def make_two_markets():
    other = make_panel(1, workers=25).with_columns(pl.col("worker", "firm") + 100)
    return pl.concat([DATA, other])


@pytest.mark.parametrize("source", ["text", "pandas", "csv", "dask", "merged", "shuffled"])
def test_every_source_gives_the_same_fit(source, engine, tmp_path, monkeypatch):
    incomplete = pl.when(pl.int_range(pl.len()) != 150).then("x")
    data = NAMED.with_columns(incomplete)
    expected = hm.ols(FORMULA, DATA.with_columns(incomplete))
    if source == "csv":
        data.write_csv(tmp_path / "panel.csv")
        data = tmp_path / "panel.csv"
    elif source == "pandas":
        data = data.to_pandas().astype({"worker": "category", "year": "float32"})
    elif source == "dask":
        data = pytest.importorskip("dask.dataframe").from_pandas(data.to_pandas(), npartitions=3)
    elif source == "shuffled":
        data = data.sample(fraction=1, shuffle=True, seed=0)
    elif source == "merged":
        monkeypatch.setattr(cells, "_MIN_MERGED_ROWS", 20)
        monkeypatch.setattr(cells, "_estimate_distinct_fraction", lambda parts: 0.0)
    fit = hm.ols(FORMULA, data)
    assert (fit.n, fit.dropped) == (len(DATA) - 1, 1)
    assert_allclose(get_slope_table(fit), get_slope_table(expected), 1e-9)
    assert fit.cv_rmse == pytest.approx(expected.cv_rmse)


def test_singletons_are_removed_recursively_and_counted(engine):
    # Removing worker 91's only row leaves firm 51 with one row, which leaves worker 90 with one.
    chain = DATA[:3].with_columns(worker=pl.Series([90, 90, 91]), firm=pl.Series([0, 51, 51]))
    data = pl.concat([DATA[:70], chain, DATA[70:]])
    fit = hm.ols(FORMULA, data)
    assert (fit.singletons, fit.n, fit.absorbed) == (
        3,
        len(DATA),
        {"worker": 40, "firm": 7, "year": 6},
    )
    assert "3 singletons removed" in str(fit)
    assert_allclose(get_slope_table(fit), get_slope_table(hm.ols(FORMULA, DATA)), 1e-9)
    assert hm.ols(FORMULA, data.with_columns(count=2), counts="count").singletons == 0


def test_absorbed_regressor_is_aliased_and_named(engine):
    data = DATA.with_columns(age=1e6 + pl.col("year") - 0.1 * pl.col("worker"))
    data = data.with_columns(sum=pl.col("x") + pl.col("firm"))
    fit = hm.ols("y ~ age + x + z + sum | worker + firm + year", data)
    assert fit.aliased == ("age", "sum")
    assert "'age'. The fixed effects of 'worker', 'firm', 'year' absorb it" in fit.notes[0]
    assert "'sum'. It is a linear combination of 'x'" in fit.notes[1]
    assert_allclose(get_slope_table(fit), get_slope_table(hm.ols(FORMULA, DATA)), 1e-8)
    new = pl.concat([data[:1], data[:1].with_columns(pl.col("age") + 1)])
    assert fit.predict(new)["flag"].to_list() == [None, "not estimable"]


def test_ill_conditioned_regressors_keep_their_digits(engine):
    data = DATA.with_columns(pl.col("v") + 1e3)
    fit = hm.ols("y ~ v + I(v^2) + x | worker + year", data, cov=hm.Cluster("worker", kind="CR1"))
    centred = fit.refit(DATA)
    assert_allclose(*(get_slope_table(f, ["I(v^2)", "x"]) for f in (fit, centred)), 1e-7)


def test_fixed_effects_add_up_to_the_fitted_values():
    data = make_two_markets()
    fit = hm.ols("y ~ x | worker[v] + firm + year", data)
    effects = fit.get_fixed_effects()
    assert effects.columns == ["factor", "level", "estimate", "row_count", "component"]
    values = {(f, int(level)): value for f, level, value, *_ in effects.iter_rows()}
    fitted = [
        fit.coef["x"] * r["x"]
        + values["worker[v]", r["worker"]] * r["v"]
        + sum(values[name, r[name]] for name in ("worker", "firm", "year"))
        for r in data.iter_rows(named=True)
    ]
    assert_allclose(fitted, fit.observations()["fitted"], atol=1e-8)
    firms = effects.filter(pl.col("factor") == "firm")
    assert firms["component"].to_list() == [0] * 7 + [1] * 7
    assert firms["row_count"].sum() == len(data)
    assert values["firm", 0] == values["firm", 100] == values["year", 2000] == 0


def test_within_r2_is_the_gain_over_the_effects_alone():
    fit, effects_only = hm.ols(FORMULA, DATA), hm.ols("y ~ 1 | worker + firm + year", DATA)
    assert fit.within_r2 == pytest.approx(1 - (1 - fit.r2) / (1 - effects_only.r2))
    assert "worker (40 levels), firm (7 levels), year (6 levels)" in str(effects_only)


def test_unseen_levels_and_pairs_across_components_get_no_number():
    fit = hm.ols(FORMULA, make_two_markets())
    new = {"worker": [0, 0, 999, None], "firm": [3, 103, 3, 3], "year": [2001] * 4}
    with pytest.warns(hm.HatmatrixWarning, match="'999' of 'worker'"):
        result = fit.predict(new | {"x": [0] * 4, "z": [1] * 4}, interval="prediction")
    assert result["flag"].to_list() == [None, "not estimable", "unseen level", "missing"]
    assert result["upper"].is_null().to_list() == [False, True, True, True]


def test_unseen_level_can_take_the_average_effect():
    fit = hm.ols("y ~ x + z | worker + year", DATA)
    known = fit.predict(DATA.with_columns(x=0.0, z=1.0, year=2001), interval="prediction")
    new = {"worker": [999], "year": [2001], "x": [0], "z": [1]}
    result = fit.predict(new, interval="prediction", unseen="average")
    assert result["flag"].to_list() == ["unseen level"]
    assert result["prediction"][0] == pytest.approx(known["prediction"].mean())
    assert (result["upper"] - result["lower"])[0] > (known["upper"] - known["lower"]).median()


def test_explanation_sums_to_the_prediction():
    fit = hm.ols(FORMULA, NAMED)
    total = fit.explain(NAMED[:1], top=len(NAMED))["contribution"].sum()
    assert total == pytest.approx(fit.predict(NAMED[:1])["prediction"][0])


def test_default_covariance_follows_the_unit():
    def describe(absorbed, **options):
        return hm.ols(f"y ~ x | {absorbed}", DATA, **options).covariance_estimator.label

    assert describe("worker + year") == "CR2 by worker"
    assert describe("state:year + worker") == "CR2 by state:year"
    assert describe("year", panel="worker") == "CR2 by worker"
    assert describe("firm + worker", time="year") == "HAC in year"
    assert describe("firm + worker") == "HC3"


@pytest.mark.parametrize("cov", [None, "HC3", hm.HAC("year"), hm.Bootstrap(draws=20)], ids=str)
def test_saved_and_pickled_fits_predict_the_same(cov, tmp_path):
    fit = hm.ols("y ~ x + z | state:year + worker[v]", NAMED, cov=cov)
    with pytest.warns(hm.HatmatrixWarning, match="under 5 rows"):
        fit.save(tmp_path / "model.json", allow_identifying=True)
    for copy in (hm.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(fit))):
        assert str(copy) == str(fit)
        assert copy.get_fixed_effects().equals(fit.get_fixed_effects())
        actual, expected = (f.predict(NAMED[::9], interval="prediction") for f in (copy, fit))
        assert_allclose(actual["upper"], expected["upper"], 1e-9)


def test_check_finds_curvature_and_keeps_the_effects():
    data = make_panel(workers=150).with_columns(pl.col("y") + pl.col("v") ** 2)
    check = hm.ols("y ~ x + z + v | worker + firm + year", data).check()
    assert check.formula.endswith("I(v^2) | worker + firm + year")


def test_commands_take_absorbed_effects(tmp_path, capsys):
    data, model, report = (str(tmp_path / name) for name in ("d.csv", "m.json", "r.html"))
    make_panel(keep=1).with_columns(pl.format("w{}", "worker").alias("worker")).write_csv(data)
    for arguments, expected in [
        (["fit", data, FORMULA, "--save", model, "--include-data"], "Absorbed fixed effects"),
        (["predict", model, data, "--interval", "prediction"], "upper"),
        (["check", data, FORMULA], "Trust"),
        (["report", data, FORMULA, "--output", report], ""),
    ]:
        assert not main(arguments)
        assert expected in capsys.readouterr().out


@pytest.mark.parametrize(
    ("formula", "pattern"),
    [
        ("y ~ 1 | worker | x ~ z", "instrumental variables are not supported"),
        ("y ~ v | x ~ z", "instrumental variables are not supported"),
        ("y ~ v + [x ~ z]", "instrumental variables are not supported"),
        ("y ~ x | worker | z", "instrumental variables are not supported"),
        ("y ~ x | z", "every row is a singleton"),
        ("y ~ (x | worker)", "random effects"),
        ("y ~ x + worker[v]", r"slopes follow '\|'"),
        ("y ~ x | worker * year", "cannot be absorbed"),
        ("y ~ x | worker[log(v)]", r"'log\(v\)' is undefined or infinite in row"),
        ("y ~ x | wroker", "no column 'wroker'"),
    ],
)
def test_invalid_formula_names_the_cause(formula, pattern):
    with pytest.raises(hm.HatmatrixError, match=pattern):
        hm.ols(formula, DATA)


def test_other_methods_refuse_absorbed_effects():
    with pytest.raises(hm.FormulaError, match="only ols"):
        hm.smooth(FORMULA, DATA, "ridge")


def test_factor_past_the_limit_points_to_absorption():
    with pytest.raises(hm.LimitError, match=r"y ~ x \| id"):
        hm.ols("y ~ C(id)", {"y": np.zeros(20_000), "id": np.arange(20_000) // 2})


def test_wide_dummy_fit_points_to_absorption(monkeypatch):
    monkeypatch.setattr("hatmatrix.results.fitting.MIN_WARNED_LEVELS", 500)
    data = make_panel(workers=500, years=3)
    with pytest.warns(hm.HatmatrixWarning, match=r"y ~ x \| worker"):
        fit = hm.ols("y ~ x + C(worker)", data, cov="classical")
    assert "'y ~ x | worker'" in fit.notes[0]


def test_failure_to_converge_is_an_error(monkeypatch):
    monkeypatch.setattr(solver, "MAX_ITERATIONS", 2)
    with pytest.raises(hm.DataError, match="did not converge"):
        hm.ols("y ~ x | worker + firm", make_panel(workers=1_000, firms=300))


def test_memory_does_not_grow_with_the_rows(monkeypatch):
    monkeypatch.setattr(cells, "_MIN_MERGED_ROWS", 100_000)
    monkeypatch.setenv("HATMATRIX_THREADS", "1")

    def measure_peak(n):
        rng = np.random.default_rng(0)
        data = {"a": rng.integers(600, size=n), "b": rng.integers(9, size=n)}
        data |= {"x": rng.normal(size=n), "y": rng.normal(size=n)}
        tracemalloc.start()
        hm.ols("y ~ x | a + b", data)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    measure_peak(300_000)
    # Blocks in flight take 16 to 22 MB at any size. The rows' codes alone would take 64 MB.
    assert measure_peak(8_000_000) < 30e6


def test_mean_intervals_of_a_model_file_without_rows(tmp_path):
    def predict_loaded(cov, **options):
        hm.ols(FORMULA, make_panel(keep=1), cov=cov).save(tmp_path / "model.json")
        return hm.load(tmp_path / "model.json").predict(DATA[:1], interval="mean", **options)

    with pytest.warns(hm.HatmatrixWarning, match="its own fixed effect"):
        assert predict_loaded(None)["upper"][0] is None
    with pytest.raises(hm.NeedsRowsError):
        predict_loaded("HC3")
    assert predict_loaded(None, method="classical")["upper"][0] is not None
