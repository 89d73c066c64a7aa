"""Coverage of the default intervals. benchmarks/studies/intervals.py is the longer study."""

import numpy as np
import polars as pl
import pytest
from public import table

import hatmatrix as hm
from hatmatrix.engine.sampling import hash_to_uniform

ERROR_TERMS = {
    "Gaussian": lambda rng, x, g: rng.normal(size=len(x)),
    "skewed": lambda rng, x, g: np.exp(x / 2) * (rng.exponential(size=len(x)) - 1),
    "heavy": lambda rng, x, g: (0.2 + abs(x)) * rng.standard_t(3, len(x)),
    "by category": lambda rng, x, g: np.array([1, 0.5, 3])[g] * rng.normal(size=len(x)),
    "curved": lambda rng, x, g: x**2 + rng.normal(size=len(x)) / 2,
    "curved and quiet": lambda rng, x, g: x**2 + rng.normal(size=len(x)) / 50,
}


def simulate_rows(rng, error_term, n, k):
    x, g = rng.normal(size=(k, n)), rng.choice(3, n, p=[0.5, 0.3, 0.2])
    y = x.sum(axis=0) + ERROR_TERMS[error_term](rng, x[0], g)
    return pl.DataFrame(
        {"y": y, "g": np.array(list("abc"))[g], **{f"x{j}": x[j] for j in range(k)}}
    )


def fit_samples(rng, error_term, n, k, samples):
    formula = "y ~ g + " + " + ".join(f"x{j}" for j in range(k))
    return [hm.ols(formula, simulate_rows(rng, error_term, n, k)) for _ in range(samples)]


def mark_covered(fit, new, response="y", level=0.9):
    actual = fit.predict(new, interval="prediction", level=level)
    return new[response].is_between(actual["lower"], actual["upper"]).to_numpy()


def find_worst_coverage(inside, regressors):
    """Return the least coverage in any fifth of a number, or category of 200 rows."""
    fractions = []
    for column in regressors:
        values = column.to_numpy()
        if column.dtype.is_numeric():
            values = np.quantile(values, [0.2, 0.4, 0.6, 0.8]).searchsorted(values)
        masks = (values == value for value in np.unique(values))
        fractions += [inside[mask].mean() for mask in masks if mask.sum() >= 200]
    return min(fractions)


@pytest.mark.parametrize("error_term", ["Gaussian", "skewed", "heavy", "by category", "curved"])
@pytest.mark.parametrize(
    ("n", "k", "samples", "min_coverage"),
    [(200, 1, 20, 0.83), (200, 5, 20, 0.83), (1_000, 10, 6, 0.86)],
)
def test_simulated_coverage_holds_in_every_quintile_and_level(
    error_term, n, k, samples, min_coverage
):
    rng = np.random.default_rng(0)
    new = simulate_rows(rng, error_term, 20_000, k)
    inside = np.mean(
        [mark_covered(fit, new) for fit in fit_samples(rng, error_term, n, k, samples)], axis=0
    )
    assert 0.88 <= inside.mean() <= 0.92
    assert find_worst_coverage(inside, new.drop("y")) >= min_coverage


@pytest.mark.parametrize(
    ("package", "name", "formula"),
    [
        ("ggplot2", "diamonds", "price ~ carat + cut + color + clarity"),
        ("AER", "CPS1988", "wage ~ education + experience + ethnicity + region + parttime"),
        ("ISLR", "Wage", "wage ~ age + year + education + jobclass + health"),
        ("modeldata", "ames", "Sale_Price ~ Gr_Liv_Area + Year_Built + Lot_Area + Bldg_Type"),
        ("modeldata", "concrete", "compressive_strength ~ cement + water + age"),
    ],
)
def test_held_out_coverage_holds_on_public_tables(package, name, formula):
    response, *regressors = formula.replace("~", "+").replace(" ", "").split("+")
    rows = pl.from_pandas(table(package, name)[[response, *regressors]])
    folds = np.random.default_rng(0).permutation(len(rows)) % 5
    inside = np.empty(len(rows))
    for held_out in folds == np.arange(5)[:, None]:
        inside[held_out] = mark_covered(
            hm.ols(formula, rows.filter(~held_out)), rows.filter(held_out), response
        )
    assert 0.88 <= inside.mean() <= 0.92
    assert find_worst_coverage(inside, rows.select(regressors)) >= 0.86


def test_leverage_does_not_scale_lack_of_fit():
    # Scaling the whole residual by sqrt(1 + x'Sx), lack of fit and all, covers 72% here.
    rng = np.random.default_rng(0)
    new, fitted = (
        simulate_rows(rng, "curved and quiet", 5_000, 5),
        fit_samples(rng, "curved and quiet", 200, 5, 20),
    )
    assert 0.88 <= np.mean([mark_covered(fit, new) for fit in fitted]) <= 0.92


@pytest.mark.parametrize("power", [0.5, 0.0])
def test_weighted_rows_are_covered_whether_or_not_the_weights_are_precisions(power):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=25_000), rng.lognormal(size=25_000)
    rows = pl.DataFrame({"x": x, "w": w, "y": x + rng.normal(size=len(x)) / w**power})
    inside = mark_covered(hm.ols("y ~ x", rows[:5_000], weights="w"), rows[5_000:])
    assert 0.88 <= inside.mean() <= 0.92
    assert find_worst_coverage(inside, rows[5_000:].drop("y")) >= 0.86


@pytest.mark.parametrize("k", [1, 10])
def test_width_is_near_classical_under_gaussian_errors(k):
    rng = np.random.default_rng(0)
    new, widths = simulate_rows(rng, "Gaussian", 2_000, k), {"local": 0, "classical": 0}
    for fit in fit_samples(rng, "Gaussian", 1_000, k, 10):
        for method in widths:
            actual = fit.predict(new, interval="prediction", level=0.9, method=method)
            widths[method] += (actual["upper"] - actual["lower"]).mean()
    assert widths["local"] <= 1.08 * widths["classical"]


def test_coverage_matches_other_levels():
    rng = np.random.default_rng(0)
    new, fitted = simulate_rows(rng, "skewed", 10_000, 2), fit_samples(rng, "skewed", 1_000, 2, 10)
    for level in 0.5, 0.8, 0.95, 0.99:
        actual = np.mean([mark_covered(fit, new, level=level) for fit in fitted])
        assert abs(actual - level) < 0.04 * np.sqrt(level * (1 - level))


@pytest.mark.filterwarnings("ignore::hatmatrix.HatmatrixWarning")
@pytest.mark.parametrize("n", [10, 25, 50])
def test_small_samples_are_covered_on_average(n):
    rng = np.random.default_rng(0)
    new = simulate_rows(rng, "skewed", 2_000, 1)
    fitted = (hm.ols("y ~ x0", simulate_rows(rng, "skewed", n, 1)) for _ in range(100))
    assert 0.88 <= np.mean([mark_covered(fit, new) for fit in fitted]) <= 0.94


def simulate_rare_subgroup(rng, kind, n, rare_count):
    """The first `rare_count` rows form the subgroup, and have five times the error SD."""
    x, g, h = rng.normal(size=n), rng.integers(4, size=n), rng.integers(3, size=n)
    rare = slice(rare_count)
    if kind == "level":
        g = rng.integers(1, 40, n)
        g[rare] = 0
    elif kind == "interaction cell":
        h[(g == 3) & (h == 2)] = 0
        g[rare], h[rare] = 3, 2
    elif kind == "numeric tail":
        x[rare] = rng.uniform(7, 8, rare_count)
    else:
        x += 3 * np.sign(x)
        x[rare] = rng.uniform(-1, 1, rare_count)
    errors = np.where(np.arange(n) < rare_count, 5, 1) * rng.normal(size=n)
    return pl.DataFrame({"x": x, "g": g, "h": h, "y": x + h + errors})


@pytest.mark.parametrize("kind", ["level", "interaction cell", "numeric tail", "numeric gap"])
@pytest.mark.parametrize(("n", "samples"), [(1_000, 6), (300_000, 2)])
def test_rare_noisy_subgroup_is_covered(kind, n, samples):
    rng = np.random.default_rng(0)
    formula = "y ~ x + C(g) * C(h)" if kind == "interaction cell" else "y ~ x + C(g) + C(h)"
    new = simulate_rare_subgroup(rng, kind, 10_000, 3_000)
    inside = np.mean(
        [
            mark_covered(hm.ols(formula, simulate_rare_subgroup(rng, kind, n, 100)), new)
            for _ in range(samples)
        ],
        axis=0,
    )
    assert 0.86 <= inside[:3_000].mean() <= 0.97
    assert 0.88 <= inside[3_000:].mean() <= 0.93


def test_indicator_absent_from_uniform_sample_is_covered():
    rng = np.random.default_rng(0)
    is_sampled = hash_to_uniform(np.arange(200_000)) < 0.1
    x = 1.0 * (~is_sampled & (np.arange(200_000) < 110))
    fit = hm.ols("y ~ x", {"x": x, "y": (1 + 4 * x) * rng.normal(size=len(x))})
    assert (
        mark_covered(fit, pl.DataFrame({"x": 1.0, "y": 5 * rng.normal(size=5_000)})).mean() >= 0.86
    )


def test_subgroup_corrections_follow_counts_and_survive_saving(tmp_path):
    rng = np.random.default_rng(0)
    rows, new = (simulate_rare_subgroup(rng, "level", n, 100) for n in (30_000, 200))
    fit = hm.ols("y ~ x + h + C(g)", rows.with_columns(copies=1 + rows["h"]), counts="copies")
    fit.save(tmp_path / "fit.json")
    actual = hm.load(tmp_path / "fit.json").predict(new, interval="prediction", level=0.9)
    assert actual.equals(fit.predict(new, interval="prediction", level=0.9))
    widths = (actual["upper"] - actual["lower"]).to_numpy()
    assert widths[:100].mean() == pytest.approx(5 * 3.29, rel=0.25)
    assert widths[100:].mean() == pytest.approx(3.29, rel=0.05)


@pytest.mark.parametrize(
    "smoother",
    [
        *("Constant", "Ridge", "Spline", "KNN", "Kernel", "KernelRidge", "Tree", "Forest"),
        *("Network", "Boosting", hm.KNN(1), hm.Forest(min_leaf=1, features=1.0)),
    ],
    ids=str,
)
def test_every_smoother_covers_new_rows(smoother):
    rng = np.random.default_rng(0)
    fit = hm.smooth("y ~ .", simulate_rows(rng, "skewed", 1_500, 2), smoother)
    # One sample of 1,500 rows has a coverage SD of 0.8%.
    assert 0.875 <= mark_covered(fit, simulate_rows(rng, "skewed", 10_000, 2)).mean() <= 0.925


@pytest.mark.parametrize("smoother", ["Constant", "Ridge", "KNN", "Tree"])
def test_leave_one_out_fit_among_tied_rows_does_not_reveal_response(smoother):
    rng = np.random.default_rng(0)
    fit = hm.smooth("y ~ g", simulate_rows(rng, "by category", 1_500, 1), smoother)
    assert 0.875 <= mark_covered(fit, simulate_rows(rng, "by category", 10_000, 1)).mean() <= 0.925


@pytest.mark.parametrize("smoother", ["Linear", "Constant", "Ridge"])
def test_rounding_error_of_fitted_value_near_zero_is_ignored(smoother):
    rng = np.random.default_rng(0)
    y = rng.normal(size=(2, 2_000))
    rows = pl.DataFrame({"g": ["a", "b"] * 2_000, "y": (y.T - y.mean(axis=1)).ravel()})
    new = rows.with_columns(y=rng.normal(size=4_000))
    assert 0.88 <= mark_covered(hm.smooth("y ~ g", rows, smoother), new).mean() <= 0.92


def test_small_counts_are_covered_in_every_category():
    rng = np.random.default_rng(0)
    g = rng.integers(5, size=30_000)
    rows = pl.DataFrame({"y": rng.poisson(np.array([0.7, 1.2, 2, 3, 1.5])[g]), "g": g.astype(str)})
    inside = [mark_covered(hm.ols("y ~ g", part), rows) for part in rows.iter_slices(1_500)]
    assert find_worst_coverage(np.mean(inside, axis=0), rows.select("g")) >= 0.88
    assert min(find_worst_coverage(each, rows.select("g")) for each in inside) >= 0.75


def test_binary_response_is_covered_in_every_level():
    rng = np.random.default_rng(0)
    g = rng.integers(5, size=21_000)
    y = rng.uniform(size=len(g)) < np.array([0.02, 0.1, 0.3, 0.5, 0.8])[g]
    rows = pl.DataFrame({"y": 1.0 * y, "g": g.astype(str)})
    inside = mark_covered(hm.ols("y ~ g", rows[:1_000]), rows[1_000:])
    assert find_worst_coverage(inside, rows[1_000:].select("g")) >= 0.86
