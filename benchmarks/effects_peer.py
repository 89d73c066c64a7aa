# /// script
# requires-python = ">=3.13,<3.15"
# dependencies = ["marginaleffects>=0.6.1", "pandas", "polars<2", "pyarrow", "statsmodels"]
# ///
"""Time marginaleffects for effects.py. It fails with Polars 2, so it has its own environment."""

import json
import sys
import time

import pandas as pd
import statsmodels.formula.api as smf
from marginaleffects import avg_slopes

formula, path = sys.argv[1:]
model = smf.ols(formula, pd.read_parquet(path)).fit(cov_type="HC3")
avg_slopes(smf.ols(formula, pd.read_parquet(path).head(200)).fit(), variables="x0")
start_time = time.perf_counter()
slopes = avg_slopes(model).sort("term")
seconds = time.perf_counter() - start_time
print(json.dumps([seconds, slopes["estimate"].to_list(), slopes["std_error"].to_list()]))
