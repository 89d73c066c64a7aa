"""Write the format 1 model and its answers in this directory. Run with hatmatrix 0.2.0."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import hatmatrix as hm

DIRECTORY = Path(__file__).parent
FORMULA = 'y ~ t + I(t >= "2023-11-06") + C(day) + I(dose > 0.2) + C(rate)'


def make_inputs():
    """Return the training frame, and the same rows in other representations."""
    index = np.arange(96)
    times = pd.date_range("2023-11-04", periods=96, freq="h", tz="America/New_York")
    frame = pd.DataFrame(
        {
            "t": times,
            "day": times[index % 2 * 24],
            "dose": np.float32([0.1, 0.2, 0.3])[index % 3],
            "rate": pd.array(np.float32([0.1, 0.7])[index // 7 % 2], "Float32"),
            "y": index + np.sin(index),
        }
    )
    return {
        "zoned": frame,
        "naive": frame.assign(**{k: frame[k].dt.tz_localize(None) for k in ("t", "day")}),
        "text": frame.astype({"t": str, "day": str}),
        "utc": frame.assign(t=times.tz_convert("UTC")),
    }


if __name__ == "__main__":
    assert hm.__version__ == "0.2.0"
    inputs = make_inputs()
    fit = hm.ols(FORMULA, inputs["zoned"])
    fit.save(DIRECTORY / "1-zoned.model.json", include_data=True)
    answers = {key: fit.predict(new)["prediction"].tolist() for key, new in inputs.items()}
    answers["terms"] = list(fit.coef)
    (DIRECTORY / "1-zoned.answers.json").write_text(json.dumps(answers) + "\n")
