"""Stata, SPSS and SAS files: display formats, storage types and value labels."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from numpy.testing import assert_allclose

import hatmatrix as hm
from hatmatrix.data.opening import open_source

WRITERS = {"dta": pyreadstat.write_dta, "sav": pyreadstat.write_sav, "xpt": pyreadstat.write_xport}
INDEX = np.arange(90)
NOISE = np.sin(INDEX**2)
LABELS = {1: "Unemployed", 2: "Employed", 3: "Retired"}
# 2015-04-01 is 20,179 days after 1960-01-01, and 157,954 days after 1582-10-14.
DAY, SPSS_DAY = 20_179, 157_954


def write(path, columns, **options):
    WRITERS[path.suffix[1:]](pd.DataFrame(columns), str(path), **options)
    return path


def write_statuses(path, codes, labels=LABELS):
    columns = {"status": np.asarray(codes, np.int32), "y": NOISE[: len(codes)]}
    return write(path, columns, variable_value_labels={"status": labels})


def predict(fit, new):
    return fit.predict(new)["prediction"].to_numpy()


@pytest.mark.parametrize(
    ("suffix", "display_formats", "stored", "expected"),
    [
        ("dta", "%td %tdnn/dd/CCYY %-tdMonth_dd,_CCYY %d", DAY, "2015-04-01"),
        ("dta", "%tc %tcDDmonCCYY_HH:MM", (DAY * 86_400 + 60) * 1000, "2015-04-01T00:01"),
        ("dta", "%tC", (DAY * 86_400 + 25) * 1000, "2015-04-01"),
        ("dta", "%tw", 55 * 52 + 2, "2015-01-15"),
        ("dta", "%tm %tmCCYY!mnn", 55 * 12 + 3, "2015-04-01"),
        ("dta", "%tm", -1, "1959-12-01"),
        ("dta", "%tq", 55 * 4 + 1, "2015-04-01"),
        ("dta", "%th", 55 * 2 + 1, "2015-07-01"),
        ("dta", "%tcHH:MM:SS", 6 * 3_600_000, 0.25),
        ("dta", "%ty %tg %9.0g", 2015, 2015),
        ("xpt", "DATE9. MONYY7. YYMMDDN8. YYQ6. E8601DA10. WORDDATE18. YEAR4.", DAY, "2015-04-01"),
        ("xpt", "DATETIME20. E8601DT19. DTMONYY7. NLDATM30.", DAY * 86_400, "2015-04-01"),
        ("xpt", "TIME8. HHMM5. TOD8.", 6 * 3600, 0.25),
        ("xpt", "BEST12. DOLLAR8.2", 2015, 2015),
        ("sav", "DATE11 MOYR8 QYR8 WKYR10 SDATE10 DATETIME20", SPSS_DAY * 86_400, "2015-04-01"),
        ("sav", "TIME8 DTIME11", 30 * 3600, 1.25),
        ("sav", "WKDAY3 MONTH3 F8.2", 3, 3),
    ],
)
def test_display_format_gives_the_unit_and_epoch(
    suffix, display_formats, stored, expected, tmp_path
):
    kind = "date" if isinstance(expected, str) else "number"
    if kind == "date":
        expected = (np.datetime64(expected) - np.datetime64("1970")) / np.timedelta64(1, "D")
    for display_format in display_formats.split():
        path = write(
            tmp_path / f"a.{suffix}", {"t": [stored, np.nan]}, variable_format={"t": display_format}
        )
        source = open_source(path, ["t"])
        source.require_columns({"t": "any"})
        assert source.columns["t"].kind == kind, display_format
        np.testing.assert_array_equal(source.head(["t"], 2).columns["t"], [expected, np.nan])


def test_stata_float_keeps_its_precision(tmp_path):
    a, b = np.float32(np.cos(INDEX) + 3), np.float32([0.1, 0.2, -999.9])[INDEX % 3]
    pd.DataFrame({"a": a, "b": b, "total": a + b, "y": NOISE}).to_stata(tmp_path / "a.dta")
    data = hm.File(tmp_path / "a.dta", missing=[-999.9])
    fit = hm.ols("y ~ a + b + total", data)
    assert (fit.n, list(fit.aliased)) == (60, ["total"])
    assert not hm.ols("y ~ I(b > 0.1)", data).aliased


@pytest.mark.parametrize("suffix", ["dta", "sav"])
@pytest.mark.parametrize("labels", [LABELS, {2: "Employed"}], ids=["all", "some"])
@pytest.mark.parametrize(
    "term", ["I(status == 2)", 'I(status == "Employed")', 'I(status %in% c("Employed", 7))']
)
def test_code_and_label_compare_equally(term, labels, suffix, tmp_path):
    codes = 1 + INDEX % 3
    path = write_statuses(tmp_path / f"a.{suffix}", codes, labels)
    hm.ols(f"y ~ {term}", path).save(tmp_path / "model.json")
    fit = hm.load(tmp_path / "model.json")
    expected = pd.Series(NOISE).groupby(codes == 2).transform("mean")
    for new in (path, {"status": codes}, write_statuses(tmp_path / "b.dta", codes)):
        assert_allclose(predict(fit, new), expected)
    assert "Retired" not in (tmp_path / "model.json").read_text()


def test_reference_level_may_be_a_code(tmp_path):
    fit = hm.ols("y ~ C(status, ref = 2)", write_statuses(tmp_path / "a.dta", 1 + INDEX % 3))
    assert list(fit.coef)[1:] == ["status[Unemployed]", "status[Retired]"]


def test_label_may_be_declared_missing(tmp_path):
    path = write_statuses(tmp_path / "a.dta", np.where(INDEX < 9, -9, INDEX), {-9: "Refused"})
    for formula in ("y ~ status", "status ~ y"):
        assert hm.ols(formula, hm.File(path, missing=["Refused"])).dropped == 9
        assert any("-9 is 'Refused'" in note for note in hm.ols(formula, path).notes)


def test_only_an_unlabelled_new_code_is_unseen(tmp_path):
    fit = hm.ols("y ~ status", write_statuses(tmp_path / "a.dta", 1 + INDEX % 3))
    expected = [*predict(fit, {"status": ["Employed", "Retired"]}), np.nan]
    pd.DataFrame({"status": [2, 3, 7]}).to_csv(tmp_path / "codes.csv")
    for new in [
        write_statuses(tmp_path / "b.dta", [2, 3, 7]),
        write_statuses(tmp_path / "recoded.dta", [1, 2, 7], {1: "Employed", 2: "Retired"}),
        tmp_path / "codes.csv",
        {"status": [2, 3, 7]},
    ]:
        with pytest.warns(hm.HatmatrixWarning, match="7"):
            assert_allclose(predict(fit, new), expected)
