"""Reading, saving and merging results files."""

import json

import pytest

from sepconv.bench.results import load_results, put
from sepconv.cli import main
from tests.replay import H100, RELEASES, cell, results

pytestmark = pytest.mark.usefixtures("no_charts")


def test_the_committed_results_survive_saving(tmp_path):
    committed = load_results(H100)
    committed.save(tmp_path / "gpu.json")
    assert load_results(tmp_path / "gpu.json") == committed


def test_a_new_cell_replaces_only_its_own_row():
    cells = [cell("a", 1.0), cell("b", 2.0), cell("a", 3.0, group="other")]
    put(cells, cell("a", 9.0, run="now"))
    assert [(it.run, it.auto.us) for it in cells] == [("now", 9), ("then", 2), ("then", 3)]


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("{", "", "is not a sepconv results file"),
        ('"format": 1,', "", "it has no 'format'"),
        ('"format": 1', '"format": 2', "has format 2"),
        (
            "12.5",
            '"12.5"',
            "cells[0].variants['auto'].us must be a number from 0 up, but is \"12.5\"",
        ),
        ("12.5", "NaN", "but is NaN"),
        ("12.5", "-1", "but is -1"),
        ('"layer": "1x1",', "", "cells[0] has no 'layer'"),
        ('"work"', '"wrok"', "cells[0] has the unknown field 'wrok'"),
        ('"run": "then"', '"run": "never"', "runs that are not listed"),
    ],
)
def test_an_unreadable_file_is_named_and_left_alone(tmp_path, capsys, right, wrong, message):
    path = tmp_path / "gpu.json"
    results(cell("a", 12.5)).save(path)
    content = path.read_text().replace(right, wrong, 1)
    path.write_text(content)
    assert main(["report", "--reports", str(tmp_path)]) == 2
    error = capsys.readouterr().err
    assert str(path) in error and message in error
    assert path.read_text() == content


def test_merging_keeps_the_later_row_and_keeps_models_apart(tmp_path):
    folder = tmp_path / "reports"
    results(cell("a", 1.0, run="2"), cell("b", 1.0, run="2")).save(folder / "some-gpu.json")
    sources = {
        "same.json": results(cell("a", 2.0, run="1"), cell("b", 2.0, run="3"), cell("c", 2.0)),
        "other.json": results(cell("a", 3.0), gpu="Other GPU"),
    }
    for name, source in sources.items():
        source.save(tmp_path / name)
    command = [
        "report",
        "--reports",
        str(folder),
        "--merge",
        *(str(tmp_path / it) for it in sources),
    ]
    assert main([*command, str(tmp_path / "missing.json")]) == 2
    assert len(list(folder.iterdir())) == 1

    assert main(command) == 0
    merged = load_results(folder / "some-gpu.json").cells
    assert [(it.name, it.auto.us) for it in merged] == [("a", 1), ("b", 2), ("c", 2)]
    assert load_results(folder / "other-gpu.json") == sources["other.json"]


def test_merging_a_run_again_once_it_is_complete_marks_it_so(tmp_path):
    source, folder = tmp_path / "theirs.json", tmp_path / "reports"
    for unfinished, expected in (("work", "work"), (None, None), ("work", None)):
        results(cell("a", 1.0), unfinished=unfinished).save(source)
        assert main(["report", "--reports", str(folder), "--merge", str(source)]) == 0
        assert load_results(folder / "some-gpu.json").runs["then"].unfinished == expected


@pytest.mark.parametrize("release", RELEASES, ids=lambda it: it.name)
def test_a_releases_results_open_whole(release, tmp_path):
    source, copy = release / "results.json", tmp_path / "copy.json"
    loaded = load_results(source)
    assert all(loaded.tables.values())
    loaded.save(copy)
    assert json.loads(copy.read_bytes()) == json.loads(source.read_bytes())
