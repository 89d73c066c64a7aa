import numpy as np
import polars as pl
import pytest

import hatmatrix as hm
from hatmatrix.data.columns import to_column
from hatmatrix.engine.factorize import factorize_keys

CONVERTERS = {
    "polars": lambda series: series,
    "categorical": lambda series: series.cast(pl.Categorical),
    "arrow": lambda series: series.to_arrow(),
    "pandas": lambda series: series.to_pandas(),
    "objects": lambda series: series.to_numpy(),
}


@pytest.mark.parametrize("distinct", [1, 511, 513, 9_000, 200_000])
def test_factorize_gives_one_code_per_distinct_key(distinct, engine):
    rng = np.random.default_rng(distinct)
    keys = rng.integers(distinct, size=2 * distinct + 5) * -(2**40)
    rows, codes = factorize_keys(keys)
    np.testing.assert_array_equal(keys[rows][codes], keys)
    assert len(rows) == len(set(keys.tolist()))


@pytest.mark.parametrize("container", CONVERTERS)
@pytest.mark.parametrize(("rows", "levels"), [(50, 5), (5_000, 3_000), (260_000, 7)])
def test_text_encoding_round_trips(container, rows, levels):
    names = pl.Series([None, "", *(f"é{k}" * (k % 9 + 1) for k in range(levels))])
    series = names.gather(np.random.default_rng(0).integers(len(names), size=rows))
    start = rows // 65_000 * 32_500
    labels = to_column(CONVERTERS[container](series), "g").read(start, min(start + 65_000, rows))
    assert (
        labels.map_levels(labels.levels, None, object).tolist() == series[start:][:65_000].to_list()
    )


@pytest.mark.parametrize("kind", ["CR1", "CR3"])
def test_text_and_integer_cluster_ids_are_equivalent(kind):
    rng = np.random.default_rng(0)
    # The last page is short enough to be coded as Python's strings.
    firm, x = rng.integers(20_000, size=130_500), rng.normal(size=130_500)
    data = pl.DataFrame({"firm": firm, "x": x, "y": x + np.sin(firm) + rng.normal(size=len(x))})
    named = data.with_columns(name="firm " + pl.col("firm").cast(str))
    fits = [
        hm.ols("y ~ x", named, cov=hm.Cluster(column, kind=kind)) for column in ("firm", "name")
    ]
    assert fits[1].se == pytest.approx(dict(fits[0].se), rel=1e-10)
    assert fits[1].cv_rmse == pytest.approx(fits[0].cv_rmse, rel=1e-10)


def test_number_in_a_long_text_array_is_located():
    texts = np.array(["a", "b"] * 130_000 + [3], object)
    with pytest.raises(hm.DataError, match="row 260000 has '3'"):
        hm.ols("y ~ g", {"y": np.arange(len(texts)), "g": texts})
