"""The first screen: how much faster and on what, where we lose, and which variant to choose."""

from collections.abc import Callable, Sequence

from sepconv.bench.markdown import MISSING, bold, counted, inert, ratio, table
from sepconv.bench.report.figures import (
    AUTO_SLACK,
    LEVEL,
    Layer,
    best_variant,
    by_kind,
    grouped,
    layers_of,
    mean,
    over_best_layout,
    quotient,
)
from sepconv.bench.report.models import our_forms
from sepconv.bench.results import Results, failures_of, is_wrong

_Case = tuple[float | None, str]  # a speed-up, and what it is of
_GROUP_TITLES = {"kernelbench": "KernelBench", "large": "large depthwise"}


def headlines(gpus: Sequence[Results]) -> list[str]:
    def bullets(write: Callable[[Results], str]) -> str:
        return "\n".join(f"- On {inert(it.gpu)}: {text}" for it in gpus if (text := write(it)))

    blocks = _gains(gpus)
    if models := bullets(_model_gains):
        blocks += [
            "Whole models, as geometric means over the plain model in the same mode:",
            models,
        ]
    blocks += _losses(gpus)
    if failures := bullets(_failures):
        blocks.append(failures)
    if advice := bullets(_advice):
        blocks += ["**Which variant.** Leave `SEPCONV_VARIANT` unset, which means `auto`.", advice]
    return blocks


def _gains(gpus: Sequence[Results]) -> list[str]:
    rows = [
        (f"{inert(results.gpu)}, {title}", timed)
        for results in gpus
        for title, cells in (("forward", results.cells), ("training step", results.steps))
        if (timed := [it for it in layers_of(cells) if it.speed_up])
    ]
    if not rows:
        return []
    groups = dict.fromkeys(it.cell.group for _, timed in rows for it in timed)

    def speed_up(layers: Sequence[Layer]) -> str:
        if not layers:
            return MISSING
        best = over_best_layout(layers)
        return f"**{mean(it.speed_up for it in layers):.1f}x**" + (
            f" ({best:.1f}x)" if best else ""
        )

    def line(title: str, layers: Sequence[Layer]) -> list[str]:
        configs = counted(len({it.cell.config for it in layers}), "config")
        means = (speed_up([it for it in layers if it.cell.group == name]) for name in groups)
        return [title, *means, f"{len(layers)} in {configs}"]

    text = (
        "**How much faster** than PyTorch, as geometric means over layers and configs (types and "
        "layouts). Its forward pass is eager or compiled, whichever is faster, and its step is "
        "eager. Where both layouts were timed, the figure in brackets lets it pick its better one."
    )
    header = ["Layers", *(inert(_GROUP_TITLES.get(it, it)) for it in groups), "Rows"]
    return [text, table(header, (line(*row) for row in rows))]


def _model_gains(results: Results) -> str:
    forms = grouped((it for it in our_forms(results) if it.speed_up), lambda it: it.use)
    return ", ".join(
        f"{use} {bold(ratio(mean(it.speed_up for it in of)))}" for use, of in forms.items()
    )


def _losses(gpus: Sequence[Results]) -> list[str]:
    def behind(cases: Sequence[_Case]) -> str:
        timed = sorted((value, what) for value, what in cases if value)
        if not (count := sum(value < LEVEL for value, _ in timed)):
            return f"none of {len(timed)}" if timed else "not measured"
        worst, what = timed[0]
        return f"{count} of {len(timed)}, at worst **{worst:.2f}x** ({inert(what)})"

    columns = [_cases_by_area(it) for it in gpus]
    areas = dict.fromkeys(
        area for it in columns for area, cases in it.items() if any(value for value, _ in cases)
    )
    rows = [[area, *(behind(it.get(area, [])) for it in columns)] for area in areas]
    header = [f"Rows more than {1 - LEVEL:.0%} behind", *(inert(it.gpu) for it in gpus)]
    return ["**Where we lose.**", table(header, rows)] if rows else []


def _cases_by_area(results: Results) -> dict[str, list[_Case]]:
    layers = [
        (it, f"{it.cell.name} {it.cell.config}{suffix}")
        for suffix, cells in (("", results.cells), (" step", results.steps))
        for it in layers_of(cells)
    ]
    areas = {
        "Layers, in the same layout": [(it.speed_up, name) for it, name in layers],
        "Layers, against PyTorch's best layout": [
            (it.over_best_layout, name) for it, name in layers
        ],
        "Calls from Python": [
            (quotient(it.torch_us, it.sepconv_us), f"{it.layer} {it.interface}")
            for it in results.eager_calls
        ],
    }
    for form, rows in grouped(our_forms(results), lambda it: it.form).items():
        areas[f"Models with {inert(form)}"] = [(it.speed_up, it.name) for it in rows]
    return areas


def _failures(results: Results) -> str:
    failures = [failures_of(row) for _, row in results.rows()]
    wrong = sum(any(map(is_wrong, it)) for it in failures)
    sentences = [f"**{counted(wrong, 'row')} gave a wrong result.**"] if wrong else []
    if untimed := sum(map(bool, failures)) - wrong:
        sentences.append(f"{counted(untimed, 'row')} could not be timed in full.")
    return " ".join(sentences)


def _advice(results: Results) -> str:
    layers = layers_of(results.cells)
    lags = [lag for it in layers if (lag := it.auto_lag) is not None]
    if not lags:
        return ""
    close = sum(lag <= AUTO_SLACK for lag in lags)
    text = (
        f"`auto` is within {AUTO_SLACK:.0%} of our best variant in {close} of "
        f"{counted(len(lags), 'row')}."
    )
    if handed_over := sum(it.is_handed_over for it in layers):
        text += f" PyTorch ran all or part of {counted(handed_over, 'row')}."
    winners = grouped(_best_variants(layers), lambda it: it[0])
    parts = [f"`{name}` for {' and '.join(it[1] for it in of)}" for name, of in winners.items()]
    return f"{text} The best to force: {'; '.join(parts)}." if parts else text


def _best_variants(layers: Sequence[Layer]) -> list[tuple[str, str]]:
    """Each with its kind of layer, which is split by type if the types disagree."""
    found = []
    for kind, of_kind in by_kind(layers).items():
        types = grouped(of_kind, lambda it: "float32" if "32" in it.cell.config else "16-bit")
        names = {f"{type_name} {kind}": best_variant(chosen) for type_name, chosen in types.items()}
        if len(set(names.values())) == 1:
            names = {kind: next(iter(names.values()))}
        found += [(name, inert(label)) for label, name in names.items() if name]
    return found
