"""The HTML report, its plots, and the CSV file of suspect pairs."""

import base64
import csv
import json
import re
import shutil
from datetime import date
from itertools import pairwise
from unittest.mock import Mock
from xml.etree import ElementTree

import pytest
from matplotlib import rc_context
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright

import faceveil
from faceveil import Audit
from faceveil.evaluation.results import Timings, Verdict
from faceveil.methods.record import Trial
from faceveil.metrics.results import PairProtocolResult
from faceveil.report import plots
from faceveil.report.csv_files import write_suspects
from faceveil.report.figures import LEFT_MARGIN, PANEL_WIDTH, RIGHT_MARGIN, STYLE
from faceveil.report.formatting import format_percent, format_title
from faceveil.report.page import write_html_report
from faceveil.report.plots import PERCENT_FORMATTER, draw_learning_curves, render_histograms, set_log_ticks
from tests.audits import (
    ESCAPE,
    FORMULA,
    MARKUP,
    MATHEMATICS,
    generate_store,
    get_audit_with_all_threats,
    get_head_audit,
    get_unlabelled_audit,
    get_unprotected_audit,
)
from tests.populations import generate_population

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
GREEN = "rgb(26, 127, 90)"


@pytest.fixture
def render_report(tmp_path):
    def render_html(*results):
        write_html_report(results, tmp_path / "page.html")
        return (tmp_path / "page.html").read_text(encoding="utf-8")

    return render_html


@pytest.fixture(scope="module")
def browser():
    if not BROWSER:
        pytest.skip("needs Chromium or Chrome on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def open_report(browser, render_report, monkeypatch):
    """A function that opens a report at desktop size. The plots are omitted, as they take most of the time."""
    monkeypatch.setattr(plots, "render_svg_figure", lambda *_: "")
    page = browser.new_page(viewport={"width": 1280, "height": 800})

    def open_page(*results):
        page.set_content(render_report(*results))
        return page

    yield open_page
    page.close()


def convert_to_pipeline_result(result):
    pairs = PairProtocolResult(
        source="drawn", pairs=60, undetected_pairs=1, accuracy=0.9, deviation=0, eer=0.1, tar_at_far={}
    )
    shared_fields = {"protocol": pairs, "milliseconds": Timings(protect=0.25, compare=0.001, embed=7)}
    names = {"backbone_name": "made-up", "variant": "veil", "trained_on": "a", "tested_on": "b"}
    return result.copy_with(**names, **shared_fields, unprotected=result.unprotected.copy_with(**shared_fields))


def test_officer_page_has_every_result_and_no_flag_or_internal_name(open_report):
    result = get_audit_with_all_threats()
    page = open_report(result)
    text = page.locator("#officer").inner_text().replace("\xa0", " ")
    accuracies = [
        format_percent(attack.strongest)
        for side in (result, result.unprotected)
        for leakage in side.attributes.values()
        for attack in leakage.by_threat.values()
        if attack.strongest
    ]
    expected = [
        "not fitted to hide site",
        date.today().isoformat(),
        faceveil.__version__,
        "200 templates of 100 subjects",
    ]
    expected += ["file itself is not protected", "it is a secret", "Not examined: age and ethnicity", *accuracies]
    expected += ["With several templates", "Irreversibility", "Unlinkability", "are rejected", "enrol again"]
    assert [part for part in expected if part not in text] == []
    internal_names = r"--\w|`|\bveil\b|backbone|threshold|cosine|budget|D_sys"
    assert not re.search(internal_names, text) and re.search(internal_names, page.locator("body").inner_text())
    assert page.locator("#headline").bounding_box()["y"] < 200


def test_officer_page_fits_one_printed_page(open_report):
    page = open_report(get_audit_with_all_threats())
    page.evaluate("document.querySelectorAll('#officer ~ *').forEach(element => element.remove())")
    assert [len(re.findall(rb"/Type /Page\b", page.pdf(format=size))) for size in ("A4", "Letter")] == [1, 1]


@pytest.mark.parametrize(
    ("leakages", "is_drawn"), [([0.9, 0.8, 0.7, 0.6, 0.55], True), ([0.9, 0.6, 0.8, 0.55, 0.85], False), ([0.6], False)]
)
def test_tuning_curve_is_drawn_only_for_significant_trend(leakages, is_drawn):
    result = get_head_audit()
    trials = [Trial(strength={}, eer=0.01 * number, leakage=leakage) for number, leakage in enumerate(leakages, 1)]
    head = result.head.copy_with(selection=result.head.selection.copy_with(tried=trials))
    assert bool(plots.render_trials([result.copy_with(head=head)])) == is_drawn


def test_report_fits_phone_escapes_names_and_makes_no_requests(browser, render_report, tmp_path):
    render_report(get_head_audit())
    page, requests, errors = browser.new_page(viewport={"width": 400, "height": 800}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.goto((tmp_path / "page.html").as_uri())
    assert page.locator("script").count() == 0
    page.get_by_text("Pairs that point to label errors").click()
    assert MARKUP in page.locator("details[open]").inner_text()
    assert set(page.evaluate("[...document.images].map(image => image.naturalWidth > 0)")) == {True}
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert ([url for url in requests if not url.startswith(("data:", "file:"))], errors) == ([], [])


def test_only_no_leak_verdict_is_green(open_report):
    result = get_unprotected_audit()
    audits = [result.copy_with(attributes={"gender": result.leakage.copy_with(verdict=verdict)}) for verdict in Verdict]
    page = open_report(*audits, result.copy_with(attributes={}))
    expected = [verdict == Verdict.NO_LEAK_FOUND for verdict in Verdict]
    for selector, unlabelled_expected in ((".result", [False]), (".verdict", []), (".badge", [])):
        colours = page.locator(selector).evaluate_all("all => all.map(e => getComputedStyle(e).borderLeftColor)")
        assert [colour == GREEN for colour in colours] == expected + unlabelled_expected


def test_results_after_the_first_are_collapsed(open_report):
    page = open_report(get_unlabelled_audit(), get_unprotected_audit())
    assert page.get_by_text("120 templates of 60 subjects").is_visible()
    assert page.get_by_text("440 templates of 220 subjects").is_hidden()
    page.locator("summary", has_text="These templates reveal gender.").click()
    assert page.get_by_text("440 templates of 220 subjects").is_visible()


def test_only_pipeline_report_is_undated_and_mentions_dvc(render_report, monkeypatch):
    result = get_head_audit()
    audit_page, pipeline_page = render_report(result), render_report(convert_to_pipeline_result(result))
    monkeypatch.setattr("faceveil.report.page.date", Mock(today=lambda: date(2001, 2, 3)))
    assert render_report(convert_to_pipeline_result(result)) == pipeline_page
    assert "2001-02-03" in render_report(get_unlabelled_audit())
    assert ("DVC's cache" in audit_page, "DVC's cache" in pipeline_page, "Date: ___" in pipeline_page) == (
        False,
        True,
        True,
    )
    assert all(part in pipeline_page for part in ("60 drawn pairs", "7.25"))


def test_titles_name_only_the_conditions_that_differ(render_report, monkeypatch):
    monkeypatch.setattr(plots, "render_svg_figure", lambda *_: "")
    first = convert_to_pipeline_result(get_head_audit())
    second = first.copy_with(tested_on="c")
    assert [format_title(first, audits) for audits in ([first], [first, second])] == ["veil", "veil, tested on b"]
    assert "Tested on c" in render_report(first, second)


def test_report_without_labels_gives_thresholds_and_no_privacy_claim(render_report):
    result = get_unlabelled_audit()
    page = render_report(result)
    assert "says nothing about privacy" in page and "--attacker-data" in page
    assert f"{result.verification.threshold_at_far['0.01']:.3f}" in page


def test_class_names_are_escaped_in_plots():
    names = [MARKUP, MATHEMATICS, ESCAPE]
    data_url = render_histograms({"$": dict.fromkeys(names, get_unprotected_audit().verification.histogram)})
    texts = {text.strip() for text in ElementTree.fromstring(base64.b64decode(data_url.split(",")[1])).itertext()}
    assert {f"{name}, mated" for name in (*names[:2], r"red\x1b[31m")} <= texts


@pytest.mark.parametrize("low", [0.5, 0.1, 2e-2, 3e-3, 1e-4, 1e-6, 1e-8])
def test_log_axis_labels_do_not_overlap(low):
    with rc_context(STYLE):
        figure = Figure(figsize=(PANEL_WIDTH - LEFT_MARGIN - RIGHT_MARGIN, 2))
        axes = figure.add_axes((0, 0, 1, 1), xscale="log", xlim=(low, 0.9))
        set_log_ticks(axes.xaxis, PERCENT_FORMATTER)
        FigureCanvasAgg(figure).draw()
        boxes = [label.get_window_extent() for label in axes.get_xticklabels() if low <= label.get_position()[0] <= 0.9]
    assert len(boxes) >= 2
    assert all(left.x1 < right.x0 for left, right in pairwise(boxes))


def test_extrapolation_continues_learning_curve():
    axes, leakage = Figure().subplots(), get_unprotected_audit().leakage
    draw_learning_curves(axes, {"Store": leakage}, "gender")
    assert axes.get_ylabel() == "Leakage of gender\nwith known subjects"
    measured, projected, chance_line = axes.lines
    assert measured.get_xdata()[-1] == projected.get_xdata()[0]
    assert list(projected.get_ydata()) == [point.projected for point in leakage.projected_curve]
    assert chance_line.get_ydata()[0] == leakage.chance


def test_formula_is_escaped_in_suspects_csv(tmp_path):
    write_suspects(get_head_audit(), tmp_path / "suspects.csv")
    rows = list(csv.DictReader((tmp_path / "suspects.csv").read_text().splitlines()))
    top = next(row for row in rows if row["kind"] == "highest_impostor")
    assert {top["first_identity"], top["second_identity"]} == {MARKUP, f"'{FORMULA}"}


def test_default_output_contains_no_subject_name(cli, tmp_path):
    generate_store(16, 2).save(tmp_path / "t.h5")
    status, stdout, _ = cli("audit", tmp_path / "t.h5", "--json", "-o", tmp_path / "r.html")
    page = re.sub(r'"data:[^"]+"', "", (tmp_path / "r.html").read_text(encoding="utf-8"))
    assert status == 0 and json.loads(stdout)["inputs"]["templates"] in page
    assert "p2_0" not in stdout + page


@pytest.mark.parametrize(
    ("sample_count", "expected"), [(1, "no subject has two distinct samples"), (2, "(FNMR) is 0.00")]
)
def test_report_renders_with_zero_or_unmeasured_fnmr(render_report, sample_count, expected):
    templates = generate_population(8, 8, sample_count, noise=0.3, seed=4)
    page = render_report(Audit.model_validate(faceveil.audit(templates)))
    assert expected in page and "inconclusive" in page
