"""Each smoother from a table to predictions of new rows, its tuning and held-out error included.

The two sides choose their own settings, so ours must be about as near the truth as the peer's.
The slow jobs go through fewer interfaces, whose cost is a trifle beside theirs. Where a peer's
search would take minutes it is given its settings, and its name says so. KNN and KernelRidge stop
at 100,000 rows, as their peers take minutes or many gigabytes beyond.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import polars as pl
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LinearRegression, RidgeCV
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer, StandardScaler
from sklearn.tree import DecisionTreeRegressor
from sklearn.utils.validation import has_fit_parameter
from statsmodels.nonparametric.kernel_regression import KernelReg
from threadpoolctl import ThreadpoolController

import hatmatrix as hm
from cases.case import Case, Job, Peer, make_r_peer
from cases.tables import Arrays, extract_columns, make_correlated_table, make_survey_table
from hatmatrix.sklearn import Regressor

NUMBERS = ["x0", "x1", "age", "income", "score"]
FORMULA = f"y ~ {' + '.join(NUMBERS)} + region"
ONE = ("Polars",)
SQUARED = "neg_mean_squared_error"
ALPHAS, FEW_ALPHAS = np.logspace(-4, 5, 50), np.logspace(-4, 0, 5)
# Peers that take many small products are several times as fast without BLAS's threads.
one_blas_thread = ThreadpoolController().wrap(limits=1, user_api="blas")


def make_nonlinear_table(rows: int, new: bool = False, is_univariate: bool = False) -> pl.DataFrame:
    """Return a table for so many rows, or 500 complete `new` rows in which y is the truth."""
    table = make_survey_table(500 if new else rows, seed=new)
    rng = np.random.default_rng([rows, new])
    region = rng.integers(3 if rows < 1000 else 9, size=len(table))
    x0, x1, age, income, score = table.select(NUMBERS).fill_null(22_000).to_numpy().T
    mean = np.sin(1.5 * x0)
    if not is_univariate:
        mean += x0 * (x1 - 10) / 25 + np.cos(age / 12) + np.log(income) + np.tanh((score - 50) / 8)
        mean += np.sin(region)
    noise = 0 if new else 0.6 * rng.normal(size=rows) / (1 if is_univariate else table["w"].sqrt())
    table = table.with_columns(y=mean + noise, region=pl.format("region {}", pl.Series(region)))
    table = table.select(["x0", "y"] if is_univariate else [*NUMBERS, "region", "w", "y"])
    return table.drop_nulls() if new else table


def make_sklearn_peer(name: str, new: pl.DataFrame, fit: Callable) -> Peer:
    """`fit` takes standardized numbers and indicators, the response and the weights."""
    levels = new["region"].unique().sort()

    def run(table: pl.DataFrame) -> np.ndarray:
        table = table.drop_nulls()
        columns = [(pl.col(n) - table[n].mean()) / table[n].std() for n in NUMBERS]
        columns += [(pl.col("region") == level).alias(level) for level in levels]
        x, at = (each.select(columns).cast(pl.Float64).to_numpy() for each in (table, new))
        return fit(x, table["y"].to_numpy(), table["w"].to_numpy()).predict(at)

    return Peer(name, run, imports="sklearn.linear_model, sklearn.model_selection")


def fit_weighted(model, x, y, w):
    inner = getattr(model, "estimator", model) if isinstance(model, GridSearchCV) else model
    return model.fit(
        x, y, **{"sample_weight": w} if has_fit_parameter(inner, "sample_weight") else {}
    )


def make_grid_search(model, setting: str, values, folds: int = 5) -> GridSearchCV:
    return GridSearchCV(model, {setting: values}, scoring=SQUARED, cv=folds)


def format_for_r(new: pl.DataFrame) -> str:
    columns = (f"{name} = c({repr(new[name].to_list())[1:-1]})" for name in new.columns)
    return f"data.frame({', '.join(columns)})"


def make_smoother_job(rows: int, name: str, peers: Callable, is_univariate: bool = False) -> Job:
    """`peers` takes the new rows, and gives a list."""
    new = make_nonlinear_table(rows, True, is_univariate)
    formula, weights = ("y ~ x0", None) if is_univariate else (FORMULA, "w")

    def run_hatmatrix(data):
        return extract_columns(
            hm.smooth(formula, data, name, weights=weights).predict(new), "prediction"
        )

    def compute_losses(*answers) -> np.ndarray:
        return np.sqrt(np.mean((np.array(answers) - new["y"].to_numpy()) ** 2, axis=1))

    @cache
    def score_other_samples() -> np.ndarray:
        """On one sample of 100 rows, which side chooses better is much a matter of luck."""
        total = np.zeros(2)
        for table in (
            make_nonlinear_table(rows + k, is_univariate=is_univariate)
            for k in range(1, 8)
            if rows <= 100
        ):
            result = peers(new)[0].run(table)
            total += compute_losses(getattr(result, "answer", result), run_hatmatrix(table))
        return total

    def validate(expected: np.ndarray, actual: np.ndarray) -> None:
        both = compute_losses(expected, actual) + score_other_samples()
        assert both[1] < 1.25 * both[0], both

    command = (
        "fit",
        "{data}",
        formula,
        "--smoother",
        name,
        *("--weights", "w") * (not is_univariate),
    )
    return Job(
        make_nonlinear_table(rows, is_univariate=is_univariate),
        run_hatmatrix,
        peers(new),
        command,
        validate=validate,
    )


def pair_with_peers(rows: int, name: str, peer: str, fit: Callable) -> Job:
    return make_smoother_job(rows, name, lambda new: [make_sklearn_peer(peer, new, fit)])


def make_ridge_job(rows: int) -> Job:
    return pair_with_peers(rows, "ridge", "RidgeCV", partial(fit_weighted, RidgeCV(ALPHAS)))


def make_additive_job(rows: int) -> Job:
    terms = " + ".join(f"s({name}, bs = 'cr')" for name in NUMBERS)
    fit = f"bam(y ~ {terms} + region, data = data, weights = w, discrete = TRUE)"
    return make_smoother_job(
        rows,
        "spline",
        lambda new: [make_r_peer("mgcv bam", "mgcv", f"predict({fit}, {format_for_r(new)})")],
    )


def make_curve_job(rows: int) -> Job:
    job = "predict(smooth.spline(data$x0, data$y, tol = 1e-6), {}$x0)$y"
    return make_smoother_job(
        rows,
        "spline",
        lambda new: [make_r_peer("smooth.spline", "stats", job.format(format_for_r(new)))],
        True,
    )


def make_local_linear_job(rows: int) -> Job:
    job = "approx(with(data, locpoly(x0, y, bandwidth = dpill(x0, y))), xout = {}$x0, rule = 2)$y"
    return make_smoother_job(
        rows,
        "kernel",
        lambda new: [make_r_peer("KernSmooth", "KernSmooth", job.format(format_for_r(new)))],
        True,
    )


def make_local_linear_2d_job(rows: int) -> Job:
    """statsmodels, the one peer that tunes several bandwidths, takes hours at 10,000 rows."""

    def run(new: pl.DataFrame, table: pl.DataFrame) -> np.ndarray:
        table, code = table.drop_nulls(), pl.col("region").str.tail(1).cast(float)
        x, at = (each.select(*NUMBERS, code).to_numpy() for each in (table, new))
        return KernelReg(table["y"].to_numpy(), x, "cccccu").fit(at)[0]

    def peers(new: pl.DataFrame) -> list[Peer]:
        peer = Peer("statsmodels", partial(run, new), imports="statsmodels.api")
        return [peer] * (rows <= 100)

    return make_smoother_job(rows, "kernel", peers)


def make_knn_job(rows: int) -> Job:
    def predict_with_cv(x, y, w):
        model = KNeighborsRegressor(15, n_jobs=-1).fit(x, y)
        model.predict(None)
        return model

    if rows > 10_000:
        return pair_with_peers(rows, "knn", "scikit-learn, k given, leave-one-out", predict_with_cv)
    search = make_grid_search(KNeighborsRegressor(), "n_neighbors", [1, 2, 3, 5, 8, 13, 21, 34, 55])
    return pair_with_peers(rows, "knn", "GridSearchCV", partial(fit_weighted, search))


def make_kernel_ridge_job(rows: int) -> Job:
    @one_blas_thread
    def fit_gaussian_process(x, y, w):
        kernel = 1.0 * RBF(np.full(x.shape[1], 2.0)) + WhiteKernel()
        return GaussianProcessRegressor(kernel, normalize_y=True).fit(x, y)

    @one_blas_thread
    def fit_low_rank(x, y, w):
        def fit(gamma, some):
            model = make_pipeline(Nystroem(gamma=gamma, n_components=500), RidgeCV(FEW_ALPHAS))
            return model.fit(x[some], y[some], ridgecv__sample_weight=w[some])

        gammas = (0.01, 0.03, 0.1, 0.3)
        return fit(max(gammas, key=lambda g: fit(g, slice(2_000))[-1].best_score_), slice(None))

    if rows <= 100:
        return pair_with_peers(
            rows, "kernelridge", "GaussianProcessRegressor", fit_gaussian_process
        )
    return pair_with_peers(rows, "kernelridge", "Nystroem + RidgeCV, one bandwidth", fit_low_rank)


def make_tree_job(rows: int) -> Job:
    model = DecisionTreeRegressor(min_samples_leaf=5, max_leaf_nodes=4096, random_state=0)
    if rows > 10_000:
        return pair_with_peers(
            rows, "tree", "scikit-learn, one tree of a given size", partial(fit_weighted, model)
        )
    search = make_grid_search(model, "max_leaf_nodes", [4, 16, 64, 256, 1024])
    return pair_with_peers(rows, "tree", "GridSearchCV", partial(fit_weighted, search))


def make_forest(rows: int, **options) -> RandomForestRegressor:
    bag, jobs = (50_000 if rows > 60_000 else None), (-1 if rows > 1_000 else None)
    options |= {"max_samples": bag, "n_jobs": jobs, "random_state": 0}
    return RandomForestRegressor(min_samples_leaf=2, max_features=0.5, **options)


def make_forest_job(rows: int) -> Job:
    model = make_forest(rows, oob_score=True)
    return pair_with_peers(
        rows, "forest", "scikit-learn, settings given", partial(fit_weighted, model)
    )


def make_network() -> MLPRegressor:
    return MLPRegressor(
        hidden_layer_sizes=32,
        activation="tanh",
        solver="lbfgs",
        alpha=1,
        max_iter=100,
        random_state=0,
    )


def make_network_job(rows: int) -> Job:
    @one_blas_thread
    def predict_with_cv(x, y, w):
        x, y, w = x[:20_000], y[:20_000], w[:20_000]
        cross_val_predict(make_network(), x, y, cv=4, params={"sample_weight": w})
        return make_network().fit(x, y, sample_weight=w)

    return pair_with_peers(rows, "network", "MLPRegressor and four folds", predict_with_cv)


def make_comparison_job(rows: int) -> Job:
    """Both sides compare on at most 5,000 rows, so one large size stands for all."""
    table = make_nonlinear_table(rows)

    def run_hatmatrix(data):
        return np.array(hm.compare(FORMULA, data, weights="w").columns["rmse"][:1])

    @one_blas_thread
    def run_peer(table):
        table = table.drop_nulls()
        table = table.sample(min(len(table), 5_000), seed=0)
        x = StandardScaler().fit_transform(table.select(NUMBERS).to_numpy())
        x = np.hstack([x, table["region"].to_dummies().to_numpy()])
        y, w, folds = table["y"].to_numpy(), table["w"].to_numpy(), 5 if rows <= 1_500 else 3
        bumps = make_pipeline(Nystroem(n_components=min(rows // 2, 500)), RidgeCV(FEW_ALPHAS))
        models = [
            DummyRegressor(),
            LinearRegression(),
            RidgeCV(ALPHAS),
            make_pipeline(SplineTransformer(10, knots="quantile"), RidgeCV(ALPHAS)),
            make_grid_search(KNeighborsRegressor(), "n_neighbors", [2, 5, 13, 34], 3),
            make_grid_search(bumps, "nystroem__gamma", [0.01, 0.03, 0.1], 3),
            make_grid_search(
                DecisionTreeRegressor(min_samples_leaf=5), "max_leaf_nodes", [4, 32, 256], 3
            ),
            make_forest(len(x)),
            make_network(),
            HistGradientBoostingRegressor(),
        ]
        compute_losses = [cross_val_predict(model, x, y, cv=folds) - y for model in models]
        return np.sqrt([np.average(np.square(compute_losses), axis=1, weights=w).min()])

    def validate(expected, actual):
        assert actual < 1.1 * expected, (expected, actual)

    peer = Peer("scikit-learn, ten models", run_peer, imports="sklearn.ensemble")
    return Job(
        table,
        run_hatmatrix,
        [peer],
        ("compare", "{data}", FORMULA, "--weights", "w"),
        validate=validate,
    )


def make_estimator_job(rows: int) -> Job:
    def predict_with(model, data):
        return model.fit(data.matrix, data["y"]).predict(data.matrix)

    def run_hatmatrix(data):
        # The first answer is asked of the table itself.
        return predict_with(
            Regressor(), Arrays(data, "c") if isinstance(data, pl.DataFrame) else data
        )

    peer = Peer("LinearRegression", partial(predict_with, LinearRegression()), "arrays")
    return Job(make_correlated_table(rows, 8), run_hatmatrix, [peer])


SOME = ("pandas", "Polars", "CSV", "command")
CASES = [
    Case("Ridge", make_ridge_job, streams=True),
    Case("Spline, one regressor", make_curve_job, interfaces=SOME),
    Case("Spline, five and a factor", make_additive_job, interfaces=SOME, streams=True),
    Case("Kernel, one regressor", make_local_linear_job, interfaces=SOME),
    Case("Kernel, five and a factor", make_local_linear_2d_job, interfaces=ONE),
    Case("KNN", make_knn_job, (100, 10_000, 100_000), ONE),
    Case("KernelRidge", make_kernel_ridge_job, (100, 10_000, 100_000), ONE),
    Case("Tree", make_tree_job, interfaces=ONE),
    Case("Forest", make_forest_job, interfaces=ONE),
    Case("Network", make_network_job, interfaces=ONE),
    Case("compare", make_comparison_job, (100, 1_000_000), ONE),
    Case("Regressor, the line", make_estimator_job, interfaces=("C", "F")),
]
