import base64
import html
import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest

import hatmatrix as hm
from hatmatrix.display.panels import CurvePanel
from hatmatrix.display.plots import render_svg
from hatmatrix.report.coverage import measure_coverage

NAME = "<img src=x onerror=alert(1)>{{ 7 * 7 }}" + "_long" * 12
LEVELS = ["</td><script>alert(2)</script>", "$x^$ & 日本語", "\x1b[31m"]
SECTIONS = "verdict coefficients effects residuals comparison coverage influence dropped command"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    rng = np.random.default_rng(0)
    x, g = rng.uniform(-1, 1, 300), rng.choice(LEVELS, 300)
    y = 2 * x**2 + 2 * x * (g == LEVELS[0]) + rng.normal(size=300)
    y[:7] = np.nan
    data = {NAME: x, "g": g, "y": y, "patient": [f"Secret {k}" for k in range(300)]}
    path = tmp_path_factory.mktemp("report") / "page.html"
    hm.report(hm.ols(f"y ~ `{NAME}` + g", data), path, smoothers=["linear", "spline"])
    return path


def test_report_has_every_section_and_no_unused_column(page):
    text = page.read_text("utf-8")
    assert re.findall(r'<section id="(\w+)"', text) == SECTIONS.split()
    assert "7 dropped for missing values" in text
    assert "Secret" not in text
    assert "patient" not in text


def test_names_are_escaped_and_no_resource_is_external(page):
    text = page.read_text("utf-8")
    assert "<script" not in text
    assert "<img src=x" not in text
    assert "\x1b" not in text
    assert LEVELS[0] in html.unescape(text)
    assert "{{ 7 * 7 }}" in text
    links = re.findall(r'(?:src|href)="([^"]*)"', text)
    assert all(link.startswith("data:") for link in links)
    images = [base64.b64decode(link.partition(",")[2]) for link in links if "svg" in link[:20]]
    assert len(images) >= 4
    for element in (
        element for image in images for element in ElementTree.fromstring(image).iter()
    ):
        assert "script" not in element.tag
        assert all(v.startswith(("#", "data:")) for k, v in element.items() if k.endswith("href"))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_report_fits_phone_width_and_images_load(page, tmp_path):
    # A frame is as narrow as a phone, which a headless window cannot be.
    framed = html.escape(page.read_text("utf-8"))
    (tmp_path / "phone.html").write_text(
        f'<meta charset="utf-8"><iframe width="360" srcdoc="{framed}">'
        "</iframe><script>onload = () => { const page = frames[0].document;"
        "document.body.textContent = JSON.stringify([page.documentElement.scrollWidth,"
        "page.scripts.length, [...page.images].map(image => image.naturalWidth)]) }</script>",
        "utf-8",
    )
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --dump-dom"
    )
    root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    locations = [f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "phone.html").as_uri()]
    command = ["chromium", *flags.split(), *root, *locations]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    width, scripts, images = json.loads(re.search(r"<body>(.*?)\s*</body>", dom, re.S)[1])
    assert width <= 360
    assert scripts == 0
    assert len(images) >= 4
    assert all(images)


def test_report_python_call_keeps_weights_and_clusters(curved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit = hm.ols("y ~ x", curved, weights="w", cov=hm.Cluster("firm"))
    hm.report(fit, page := tmp_path / "page.html", smoothers=[hm.Linear(), hm.Ridge(alpha=2)])
    first = page.read_text("utf-8")
    assert "a fifth of the groups of firm" in first
    page.unlink()
    exec(html.unescape(first.rpartition("<pre>")[2].partition("</pre>")[0]), {"data": curved})
    assert page.read_text("utf-8") == first


def test_small_fit_reports_skipped_sections(table_b, tmp_path):
    hm.report(hm.ols("y ~ x", table_b, counts="w"), tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text("utf-8")
    assert "it takes 40 rows to measure" in text


def test_failed_report_keeps_existing_file(curved, tmp_path):
    (page := tmp_path / "page.html").write_text("old")
    fit = hm.ols("y ~ x", curved)
    with pytest.raises(hm.OptionError, match="Spline"):
        hm.report(fit, page, smoothers=["splime"])
    with pytest.raises(hm.OptionError, match="made from a fit"):
        hm.report(page, fit)
    curved["y"][0] = 0
    with pytest.raises(hm.DataError, match="edited in place"):
        hm.report(fit, page)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_coverage_is_out_of_sample():
    rng = np.random.default_rng(0)
    x, t = rng.normal(size=1000), np.arange(1000)
    data = {"x": x, "t": t, "y": x + rng.normal(size=1000) * np.where(t < 870, 1, 6)}
    # Shuffled folds have all seen the late, noisy rows. The fold of the last period has not.
    shuffled = measure_coverage(hm.ols("y ~ x", data), ["x"]).subgroups
    in_time = measure_coverage(hm.ols("y ~ x", data, cov=hm.HAC("t")), ["x"]).subgroups
    assert shuffled[0].covered == pytest.approx(0.9, abs=0.02)
    assert not any(group.undercovers for group in shuffled)
    assert in_time[0].undercovers
    assert sum(group.rows for group in shuffled if group.by == "x") == 1000


def test_report_collapses_wide_factor_and_explains_missing_bands(curved, tmp_path):
    fit = hm.ols("y ~ x + C(firm)", curved, cov=hm.Cluster("firm"))
    hm.report(fit, tmp_path / "page.html", smoothers=["linear"])
    text = (tmp_path / "page.html").read_text("utf-8")
    assert f"and {len(fit.coef) - 4} more for firm" in text
    assert "cannot be estimated: see the note" in text
    with pytest.raises(hm.OptionError, match="a report is HTML"):
        hm.report(fit, tmp_path / "page.pdf")


def test_coverage_accepts_categorical_times_and_boolean_counts():
    rng = np.random.default_rng(0)
    numeric = pd.DataFrame({"x": rng.normal(size=90), "y": rng.normal(size=90), "t": range(90)})
    numeric["c"] = (rng.random(90) < 0.9).astype(int)
    stored = numeric.astype({"t": "category", "c": bool})
    for options in ({"cov": hm.HAC("t")}, {"counts": "c"}):
        fits = [hm.ols("y ~ x", data, **options) for data in (numeric, stored)]
        assert measure_coverage(fits[0], ["x"]) == measure_coverage(fits[1], ["x"])


def test_concurrent_rendering_preserves_rc_params():
    panel = CurvePanel("x", "y", scatter_points=np.eye(2))
    with matplotlib.rc_context({"font.size": 23}), ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(render_svg, [panel] * 8))) == 1
        assert matplotlib.rcParams["font.size"] == 23


def test_coverage_does_not_depend_on_a_learned_response_scale():
    t = np.arange(400)
    data = {"t": t, "y": 0.1 * t + np.random.default_rng(0).normal(size=400)}
    raw, scaled = (
        measure_coverage(hm.ols(f"{response} ~ t", data, cov=hm.HAC("t")), []).subgroups[0].covered
        for response in ("y", "scale(y)")
    )
    assert scaled == pytest.approx(raw, abs=0.01)
