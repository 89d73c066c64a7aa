import dask.dataframe as dd
from numpy.testing import assert_allclose

import hatmatrix as hm


def test_dask_gives_the_estimates_of_a_frame(frame, client):
    rows = frame.drop("day").to_pandas()
    options = {"sampling_weights": "w", "cov": hm.Cluster("firm")}
    actual, expected = (
        hm.ols("y ~ x * g + log(z)", data, **options, **more).estimate_effects(["x", "z"], by="g")
        for data, more in ((dd.from_pandas(rows, 3), {"client": client}), (rows, {}))
    )
    assert_allclose(actual.columns()["upper"], expected.columns()["upper"], rtol=1e-8)
    assert_allclose(actual.get_weights(), expected.get_weights(), atol=1e-12)
