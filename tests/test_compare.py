"""`sepconv compare`."""

from dataclasses import replace

import pytest

from sepconv.bench.results import Conditions, Measurement, Results, Run, load_results
from sepconv.cli import main
from tests.replay import H100, cell, results


@pytest.fixture
def compare(tmp_path, capsys):
    def run(old, new, *options):
        old.save(tmp_path / "old.json")
        new.save(tmp_path / "new" / "gpu.json")
        status = main(["compare", str(tmp_path / "old.json"), str(tmp_path / "new"), *options])
        return status, "".join(capsys.readouterr())

    return run


def again(auto, **changes):
    return cell("a", None, run="now", variants={"auto": auto}, **changes)


@pytest.mark.parametrize(
    ("new", "verdict", "status"),
    [
        (again(Measurement(90.0)), "faster", 0),
        (again(Measurement(103.0)), "too close to call", 0),
        (again(Measurement(104.0)), "slower", 1),
        (again(Measurement(104.0, spread=0.05)), "too close to call", 0),
        (again(Measurement(failure="wrong result: 1 element")), "broken", 1),
        (again(Measurement(failure="refused: too wide")), "broken", 1),
        (again(Measurement(100.0), peers={"eager": Measurement(999.0)}), "too close to call", 0),
        (again(Measurement(999.0), layer="3x3"), "another layer", 0),
        (cell("a", 100.0), "not measured again", 0),
        (cell("a", 200.0), "slower", 1),
        (cell("c", 999.0), "only in OLD", 0),
    ],
)
def test_verdict(compare, new, verdict, status):
    other = cell("b", 1.0)
    found, output = compare(results(cell("a", 100.0), other), results(new, other))
    assert found == status and output.startswith(verdict)


def test_options_and_flags(compare):
    hot = again(Measurement(108.0, conditions=Conditions(throttled=["overheating"])))
    files = results(cell("a", 100.0)), results(hot)
    assert "group a float32/nchw auto (NEW: overheating)" in compare(*files, "--changed")[1]
    status, output = compare(*files, "--tolerance", "10%", "--changed")
    assert status == 0 and "group a" not in output


def test_rows_that_were_not_measured_again_do_not_count_as_agreeing(compare):
    old = results(*(cell(name, 100.0) for name in "abcd"))
    new = [cell(name, us, run="now") for name, us in zip("abc", (98.0, 102.0, 90.0), strict=True)]
    assert "\n2 of 3 rows (66.6%) agree within 3%" in compare(old, results(*new, old.cells[3]))[1]


def test_every_part_of_the_committed_results_is_compared(compare):
    old, new = load_results(H100), load_results(H100)
    assert compare(old, new)[0] == 0
    new.runs["now"] = replace(next(iter(new.runs.values())), started="now")
    for rows in new.tables.values():
        rows[:] = [replace(row, run="now") for row in rows]
    new.eager_calls[0] = replace(new.eager_calls[0], sepconv_us=2 * old.eager_calls[0].sepconv_us)
    status, output = compare(old, new, "--changed")
    assert status == 1 and output.count("call from Python") == 2 and "1 regression" in output
    for part in ("forward", "step", "model", "first call", "first forward"):
        assert f"\n  {part}: " in output


@pytest.mark.parametrize("table", ["eager_calls", "models"])
@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [
        (1.5, 1.0, "slower"),
        (3.0, 1.5, "slower"),
        (0.5, 1.0, "faster"),
        (1.5, 1.5, "too close to call"),
        (1.5, 3.0, "too close to call"),
        (1.0, 0.5, "too close to call"),
    ],
)
def test_a_slower_host_is_no_regression(compare, table, ours, theirs, verdict):
    committed = load_results(H100)
    row = committed.tables[table][0]

    def timed(run, ours, theirs):
        if table == "models":
            times = {"fuse": ours, "plain": theirs}
            forms = {it: replace(row.forms[it], ms=ms, spread=0.0) for it, ms in times.items()}
            changed = replace(row, run=run, forms=forms)
        else:
            changed = replace(row, run=run, sepconv_us=ours, torch_us=theirs, spread=0.0)
        return Results("GPU", {run: Run(run, {}, 3e12)}, **{table: [changed]})

    status, output = compare(timed("then", 1.0, 1.0), timed("now", ours, theirs))
    assert output.startswith(verdict) and status == (verdict == "slower")


def test_files_with_nothing_in_common_do_not_pass(compare):
    status, output = compare(results(cell("a", 1.0)), results(cell("b", 1.0)))
    assert status == 2 and "no row in common" in output


@pytest.mark.parametrize(
    ("options", "verdict"), [("bias", "slower"), (None, "slower"), ("bias, relu", "another layer")]
)
def test_a_layer_with_other_options_is_no_regression(compare, options, verdict):
    other = cell("b", 1.0)
    old = results(cell("a", 100.0, options="bias"), other)
    new = results(again(Measurement(200.0), options=options), other)
    assert compare(old, new)[1].startswith(verdict)


def test_folders_with_several_gpus_are_compared_by_gpu(tmp_path, capsys):
    def run(old, new):
        return main(["compare", str(tmp_path / old), str(tmp_path / new)]), capsys.readouterr()

    for gpu, us in (("A", 200.0), ("B", 50.0)):
        results(cell("a", 100.0), gpu=gpu).save(tmp_path / "old" / f"{gpu}.json")
        results(again(Measurement(us)), gpu=gpu).save(tmp_path / "new" / f"{gpu}.json")
    status, output = run("old", "new")
    assert status == 1 and "On A\nslower" in output.out and "On B\nfaster" in output.out
    assert run("old", "new/B.json")[0] == 0

    results(cell("a", 1.0), gpu="C").save(tmp_path / "c.json")
    status, output = run("old", "c.json")
    assert status == 2 and "no GPU in common" in output.err
    results(cell("a", 1.0), gpu="A").save(tmp_path / "old" / "copy.json")
    status, output = run("old", "new")
    assert status == 2 and "several files for one GPU" in output.err
