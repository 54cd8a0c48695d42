"""The generated pages and charts."""

import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from sepconv.bench.report import pages_of, render
from sepconv.bench.report.chart_data import charts_of
from sepconv.bench.report.drawing import draw
from sepconv.bench.report.hardware import COMPILED_FOR
from sepconv.bench.results import (
    Conditions,
    EagerCall,
    Measurement,
    ModelCell,
    ModelTime,
    Work,
    flags_of,
)
from sepconv.bench.store import load_folder
from sepconv.cli import main
from tests.replay import REPORTS, cell, results
from tests.test_compile import SHARED

STALE = "run `sepconv report` and commit what it changes"
WORK = Work("depthwise", 10**6, 10**7)


def overview(*gpus):
    return pages_of({f"gpu {number}": it for number, it in enumerate(gpus)})["README.md"]


def timed(name, **times):
    variants = {key: Measurement(us, kernels=[f"{key}_depthwise"]) for key, us in times.items()}
    return cell(name, None, variants=variants, work=WORK)


def test_committed_reports_match_their_results():
    gpus = load_folder(REPORTS)
    pages = pages_of(gpus)
    charts = {it.file_name(stem): it for stem, of in gpus.items() for it in charts_of(of)}
    generated = {path.name for path in REPORTS.iterdir() if path.suffix in (".md", ".svg")}
    assert gpus and generated == {*pages, *charts}, STALE
    for name, text in pages.items():
        is_current = (REPORTS / name).read_text(encoding="utf-8") == text  # a diff would be slow
        assert is_current, f"{name}: {STALE}"
    for name, chart in charts.items():
        assert ElementTree.parse(REPORTS / name).findtext(".//{*}identifier") == chart.digest, STALE
        assert (REPORTS / name).stat().st_size < 150_000


def test_a_charts_digest_follows_its_data():
    before, after = (charts_of(results(timed("a", auto=us))) for us in (10.0, 11.0))
    assert len({chart.digest for chart in before + after}) == 6


def test_the_report_uses_the_faster_peer_and_shows_losses_and_hand_overs():
    report = render(results(cell("wins", 25.0), cell("loses", 400.0)))
    assert "| group | **2.00x**, -, 10% (2) |" in report
    assert "| loses (group) | float32/nchw | 0.50x | register_depthwise_flat + PyTorch |" in report
    assert "| 1 of 2, at worst **0.50x** (loses float32/nchw) |" in report


def test_a_layer_that_beats_the_floor_does_not_make_up_for_another():
    report = render(results(cell("beats", 2.5), cell("lags", 40.0)))
    assert ", 50% (2) |" in report and "| 400% |" in report


def test_steps_are_reported_apart_from_forward_cells():
    stored = results(cell("a", 100.0))
    stored.steps = [cell("a", 800.0, peers={"eager": Measurement(400.0)})]
    _, forward, steps, _ = render(stored).split("\n## ")
    assert "**2.00x**" in forward and "0.50x" not in forward
    assert "| a | 1x1 | 10.0 | 400 | 800 | **0.50x** |" in steps


def test_the_best_layout_is_that_of_the_same_layer_and_type():
    quick = {"eager": Measurement(50.0)}
    nhwc = cell("a", 25.0, config="float32/nhwc", peers=quick)
    report = render(results(cell("a", 100.0), nhwc))
    assert "| a | 1x1 | 10.0 | 200 | 100 | **2.00x** | 0.50x |" in report
    assert "best layout | 1 of 2, at worst **0.50x**" in report
    for change in ({"layer": "3x3"}, {"options": "relu"}, {"config": "float16/nhwc"}):
        stored = results(cell("a", 100.0, options=""), replace(nhwc, **change))
        assert "| 200 | 100 | **2.00x** | - |" in render(stored)


def test_the_advice_compares_variants_on_the_same_layers():
    both = timed("both", naive=100.0, register=50.0, tensorcore=1.0, auto=50.0)
    report = render(results(both, timed("refused", naive=100.0, register=50.0, auto=50.0)))
    assert "best variant in 1 of 2 rows" in report and "`register` for depthwise" in report
    assert "| both (group) | float32/nchw | 4900% | tensorcore |" in report


def test_a_hand_over_is_never_shown_as_our_kernel():
    handed = cell("a", 10.0, work=WORK)
    handed.variants["tiled"] = Measurement(5.0, kernels=["tiled_depthwise", "torch"])
    speed_ups, roofline, ladder = charts_of(results(handed))
    assert speed_ups.groups == [("group", [("a", [("float32/nchw", 20.0, True)])])]
    assert (roofline.ours, roofline.handed_over) == ([], [(10.0, 1.0)])
    assert ladder.kinds == {"depthwise": {"float32/nchw": {"auto": 20.0}}}
    assert "| 5.0 (with PyTorch) |" in render(results(handed))


@pytest.mark.parametrize(
    ("conditions", "load", "state", "run"),
    [
        (Conditions(), None, "unknown", "1"),
        (Conditions(1980, 2619, [], None), 0, "unknown", "1"),
        (Conditions(1980, 2619, [], False), 0, "none seen", "1"),
        (Conditions(1980, 2619, [], False), 60, "**1 row flagged** (busy GPU)", "1 **(busy GPU)**"),
        (Conditions(9, 9, ["hot"], False), 0, "**1 row flagged** (hot)", "1 **(hot)**"),
    ],
)
def test_only_a_gpu_that_was_watched_is_called_undisturbed(conditions, load, state, run):
    row = cell("a", 1.0, peers={}, variants={"auto": Measurement(1.0, conditions=conditions)})
    report = render(results(row, load_percent=load))
    assert f"Throttling and sharing: {state}." in report and f"| - | {run} |" in report


@pytest.mark.parametrize(("spread", "flags"), [(None, []), (0.1, []), (0.11, ["unsteady host"])])
def test_a_wide_spread_on_the_hosts_clock_is_flagged(spread, flags):
    forms = {"plain": ModelTime(8.0, spread=spread), "fuse": ModelTime(4.0, spread=0.01)}
    model = ModelCell("then", "net", "9x9", "float32/nchw", 64, "inference", "eager", forms)
    assert flags_of(model) == flags_of(EagerCall("then", "layer", "module", 1, 1, spread)) == flags


def test_the_overview_tells_measured_gpus_from_those_only_compiled_for():
    page = overview(results(cell("a", 1.0), architecture=80), results(cell("a", 1.0), gpu="H200"))
    assert "A100 | **Measured:** [Some GPU](gpu%200.md) |" in page
    assert "H200 | **Measured:** [H200](gpu%201.md) |" in page
    assert page.count("Only compiled") == len(COMPILED_FOR) - 2
    assert COMPILED_FOR.keys() == SHARED.keys()


def test_names_stay_text_in_markdown():
    name = "a|b\n<script> [x](y) * $z$ http://b.example"
    stored = results(cell(name, 400.0, group=name), gpu=name, commit=name)
    for page in (render(stored), overview(stored)):
        assert r"a\|b \<script\> \[x\](y) \* \$z\$ http\://b.example" in page
        assert "<script>" not in page


@pytest.mark.filterwarnings("error::UserWarning")
def test_charts_are_repeatable_and_their_names_stay_text():
    name = "$\\frac{a$ <b>&\u5c42"
    speed_ups, *others = charts_of(results(cell(f"{name}\x01", 10.0, work=WORK), gpu=name))
    assert draw(speed_ups) == (first := draw(speed_ups))
    assert name in ElementTree.fromstring(first).itertext()
    for chart in others:
        assert f"{chart.caption}: {name}" in ElementTree.fromstring(draw(chart)).itertext()


def test_a_chart_of_small_gains_has_a_scale():
    speed_ups, _, ladder = charts_of(results(timed("a", auto=195.0)))
    for chart in (speed_ups, ladder):
        assert {"0.5x", "1x", "2x"} <= set(ElementTree.fromstring(draw(chart)).itertext())


@pytest.mark.parametrize("name", ["README.md", "gpu.md"])
def test_somebodys_own_page_is_spared(name, tmp_path, capsys, no_charts):
    results(cell("a", 1.0)).save(tmp_path / "gpu.json")
    (tmp_path / name).write_text("Mine")
    for _ in range(2):
        assert main(["report", "--reports", str(tmp_path)]) == 0
        out = capsys.readouterr().out
        assert (tmp_path / name).read_text() == "Mine"
        assert out.count("Left ") == out.count("Wrote ") == 1


@pytest.mark.parametrize("name", ["typo", "gpu.json"])
def test_a_report_needs_a_folder(name, tmp_path, capsys):
    results(cell("a", 1.0)).save(tmp_path / "gpu.json")
    assert main(["report", "--reports", str(tmp_path / name)]) == 2
    assert f"{name} is not a folder" in capsys.readouterr().err


def test_a_folder_can_be_merged(tmp_path, capsys, no_charts):
    theirs, ours = tmp_path / "theirs", tmp_path / "ours"
    theirs.mkdir()
    command = ["report", "--reports", str(ours), "--merge", str(theirs)]
    assert main(command) == 2 and "holds no results file" in capsys.readouterr().err
    for gpu in ("one", "two"):
        results(cell("a", 1.0), gpu=gpu).save(theirs / f"{gpu}.json")
    assert main(command) == 0 and load_folder(ours) == load_folder(theirs)


def test_without_matplotlib_the_pages_are_still_written(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "sepconv.bench.report.drawing", None)
    results(cell("a", 1.0)).save(tmp_path / "gpu.json")
    assert main(["report", "--reports", str(tmp_path)]) == 2
    assert (tmp_path / "gpu.md").exists() and "need matplotlib" in capsys.readouterr().err


def test_the_first_screen_shows_that_one_gpu_has_less_measured():
    full = results(cell("a", 100.0), cell("a", 50.0, config="float32/nhwc"), gpu="Full")
    full.eager_calls = [EagerCall("then", "layer", "module", 1, 1)]
    partial = results(cell("a", 100.0), gpu="Partial")
    page = overview(full, partial)
    assert "| Full, forward | **2.8x** (2.8x) | 2 in 2 configs |" in page
    assert "| Partial, forward | **2.0x** | 1 in 1 config |" in page
    assert "| Calls from Python | none of 1 | not measured |" in page
    assert "Layers, against PyTorch's best layout" not in overview(partial)
