import numpy as np
import polars as pl
import pytest
from many_fits.test_groups import assert_tables_equal, make_data

import hatmatrix as hm
from hatmatrix.linear import solver

CLUSTER = hm.Cluster("firm")


@pytest.fixture
def factorizations(monkeypatch):
    calls, factorize = [], solver.factorize_design
    monkeypatch.setattr(solver, "factorize_design", lambda *a: calls.append(1) or factorize(*a))
    return calls


def assert_equals_own_fits(fits, terms, data, **options):
    table = fits.to_frame()
    for response, fit in fits.items():
        expected = hm.ols(f"{response} ~ {terms}", data, **options)
        assert_tables_equal(table.filter(response=response), expected.to_frame())
        assert (fit.n, fit.dropped, fit.notes) == (expected.n, expected.dropped, expected.notes)
        assert fit.cv_rmse == pytest.approx(expected.cv_rmse, rel=1e-8)
        np.testing.assert_allclose(
            fit.predict(data[:5])["prediction"], expected.predict(data[:5])["prediction"], rtol=1e-8
        )


@pytest.mark.parametrize(
    ("row_count", "options"),
    [
        (200, {}),
        (200, {"cov": CLUSTER, "weights": "w", "counts": "m"}),
        (200, {"cov": hm.HAC("t")}),
        (200, {"cov": hm.Bootstrap(draws=49)}),
        (200, {"sampling_weights": "w"}),
        (30_000, {"cov": CLUSTER, "weights": "w"}),
    ],
)
def test_responses_share_one_factorization(factorizations, row_count, options):
    data = make_data(row_count).with_columns(x=pl.when(pl.col("t") % 50 != 7).then("x"))
    fits = hm.ols("cbind(y, v, log(w)) ~ x + f + offset(z)", data, **options)
    assert (len(fits), len(factorizations)) == (3, 1)
    assert_equals_own_fits(fits, "x + f + offset(z)", data, **options)


@pytest.mark.parametrize("row_count", [100, 30_000])
def test_ill_conditioned_responses_equal_their_own_fits(tmp_path, factorizations, row_count):
    x, z, v = map(pl.col, "xzv")
    data = make_data(row_count).with_columns(
        exact=1 + 2 * z, close=z + 1e-5 * v, shifted=v + 1e9, copy=2 * z, x=x + 1e9
    )
    fits = hm.ols("cbind(y, exact, close, shifted) ~ x + z + copy", data, cov=CLUSTER)
    assert len(factorizations) == 1
    assert_equals_own_fits(fits, "x + z + copy", data, cov=CLUSTER)
    fits["y"].save(tmp_path / "m.json")
    np.testing.assert_allclose(
        hm.load(tmp_path / "m.json").predict(data[:5])["prediction"],
        fits["y"].predict(data[:5])["prediction"],
    )


def test_each_group_is_factorized_once_for_each_set_of_rows(factorizations):
    data = make_data(200, 3).with_columns(u=pl.when(pl.col("z") < 1).then("w"))
    table = hm.ols("cbind(y, u, v) ~ x", data, by="g", cov=CLUSTER).to_frame()
    assert len(factorizations) == 6
    for response in "yuv":
        expected = hm.ols(f"{response} ~ x", data.filter(g=2), cov=CLUSTER).to_frame()
        assert_tables_equal(table.filter(g=2, response=response), expected)


@pytest.mark.parametrize("value", [np.inf, 1e200])
@pytest.mark.parametrize("responses", ["u, y, v", "y, u, v"])
def test_an_invalid_response_fails_alone(responses, value):
    data = make_data().with_columns(u=pl.when(pl.col("t") == 9).then(value).otherwise("w"))
    fits = hm.ols(f"cbind({responses}) ~ x", data, cov=CLUSTER)
    assert list(fits.failures) == ["u"]
    assert "'u'" in fits.failures["u"]
    assert_equals_own_fits(fits, "x", data, cov=CLUSTER)
