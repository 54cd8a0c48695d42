"""The pages and charts that are generated from a folder of results."""

from pathlib import Path

from sepconv.bench.report.chart_data import Chart, charts_of
from sepconv.bench.report.gpu_page import MARK, render
from sepconv.bench.report.overview import render_overview
from sepconv.bench.results import Results, ResultsError
from sepconv.bench.store import load_folder

OVERVIEW = "README.md"


def pages_of(gpus: dict[str, Results]) -> dict[str, str]:
    """By file name."""
    pages = {f"{stem}.md": render(results, stem) for stem, results in gpus.items()}
    return {OVERVIEW: render_overview(gpus), **pages} if gpus else {}


def rebuild_reports(folder: Path) -> tuple[list[Path], list[Path]]:
    """Returns the pages that it wrote, and those that it spared as somebody's own."""
    gpus = load_folder(folder)
    written, spared = [], []
    for name, text in pages_of(gpus).items():
        page = folder / name
        if page.exists() and MARK.encode() not in page.read_bytes():
            spared.append(page)
        else:
            page.write_text(text, encoding="utf-8")
            written.append(page)
    for stem, results in gpus.items():
        for chart in charts_of(results):
            (folder / chart.file_name(stem)).write_text(_draw(chart), encoding="utf-8")
    return written, spared


def _draw(chart: Chart) -> str:
    try:
        from sepconv.bench.report.drawing import draw
    except ImportError as error:
        raise ResultsError(
            f"the pages are written, but their charts need matplotlib ({error}); install it, and "
            "run `sepconv report`"
        ) from error
    return draw(chart)
