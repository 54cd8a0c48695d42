"""The folder's README.md: every GPU model in brief."""

from urllib.parse import quote

from sepconv.bench.markdown import inert, table
from sepconv.bench.report import layers
from sepconv.bench.report.chart_data import charts_of
from sepconv.bench.report.figures import grouped, layers_of
from sepconv.bench.report.gpu_page import MARK, TERMS
from sepconv.bench.report.hardware import COMPILED_FOR, architecture_of
from sepconv.bench.report.headlines import headlines
from sepconv.bench.report.models import model_summary
from sepconv.bench.report.runs import NOT_RECORDED, provenance
from sepconv.bench.results import Results


def render_overview(gpus: dict[str, Results]) -> str:
    blocks = [
        MARK,
        "# sepconv benchmark",
        *headlines(list(gpus.values())),
        "## GPUs",
        _coverage(gpus),
        f"{TERMS} The tables of layers give {layers.SUMMARY_KEY}",
    ]
    for stem, results in gpus.items():
        blocks += _in_brief(stem, results)
    return "\n\n".join(blocks) + "\n"


def _coverage(gpus: dict[str, Results]) -> str:
    measured = grouped(gpus, lambda stem: architecture_of(gpus[stem]))

    def row(architecture: int | None) -> list[str]:
        links = [_link(gpus[stem].gpu, stem) for stem in measured.get(architecture, [])]
        return [
            f"sm_{architecture}" if architecture else NOT_RECORDED,
            COMPILED_FOR.get(architecture or 0, ""),
            f"**Measured:** {', '.join(links)}" if links else "Only compiled; not measured",
        ]

    architectures = dict.fromkeys([*measured, *COMPILED_FOR])
    return table(["Architecture", "Such as", "Status"], map(row, architectures))


def _in_brief(stem: str, results: Results) -> list[str]:
    blocks = [
        f"## {inert(results.gpu)}",
        f"{provenance(results)} {_link('Its page', stem)} has every row and every loss.",
    ]
    if results.cells:
        blocks += ["### Forward pass", layers.summary(layers_of(results.cells))]
        blocks += [chart.markdown(stem) for chart in charts_of(results)]
    if results.steps:
        blocks += ["### Training step", layers.summary(layers_of(results.steps))]
    if results.models:
        blocks += ["### Whole models", *model_summary(results)]
    return blocks


def _link(text: str, stem: str) -> str:
    return f"[{inert(text)}]({quote(stem)}.md)"
