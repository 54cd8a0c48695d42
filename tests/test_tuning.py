"""`sepconv tune` with made-up times, and how `auto` follows the table that it stores."""

import json
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import pytest
import torch

import sepconv
from sepconv.bench.timing import Timing
from sepconv.bench.workloads import Workload
from sepconv.cli import main
from sepconv.dispatch import forget_routes
from sepconv.request import Options
from sepconv.runtime.source import instantiation
from sepconv.tuning import run, table
from sepconv.tuning.lookup import layer_key
from sepconv.tuning.run import Settings, tune
from sepconv.tuning.table import Entry, TableError, read_table, store, table_path
from sepconv.variants import VARIANTS, plans_for_any_batch
from sepconv.verify.cases import Case, call_public_function
from sepconv.verify.check import backend_of, planning_for, tf32_set
from sepconv.verify.oracle import Arithmetic, assert_matches, expect
from tests.replay import RELEASES

GPU, CONFIG = "Test GPU", "float32/nchw"
DEPTHWISE = Workload("g", "dw", Case("depthwise", (2, 4, 10, 10), options=Options(padding=(1, 1))))
SEPARABLE = Workload("g", "block", replace(DEPTHWISE.case, operator="separable", out_channels=5))
LAYER = layer_key(DEPTHWISE.problem(CONFIG))


@pytest.fixture(autouse=True)
def limits(device, tmp_path, monkeypatch):
    """A named device whose tables lie in a fresh folder. Built kernels stay in the usual one."""
    monkeypatch.setattr(table, "cache_dir", lambda: tmp_path / "cache")
    named = replace(backend_of(device).limits, name=GPU)
    with planning_for(device, named):
        yield named


@pytest.fixture
def tiles(limits):
    """The tiled variant's candidates, without its rule's."""
    problem, tiled = DEPTHWISE.problem(CONFIG), VARIANTS["tiled"]
    rule = tiled.plan(problem, limits).tile
    return [plan.tile for plan in tiled.candidates(problem, limits) if plan.tile != rule]


@pytest.fixture
def run_tune(device):
    """`times` maps a tile or a variant to microseconds, or to a series of them; all else is 100."""

    def run_tune(times, workloads=(DEPTHWISE,), spread=0.0, **settings):
        series = {name: cycle(us if isinstance(us, list) else [us]) for name, us in times.items()}

        def timer(contender, calls):
            calls[0]()
            names = (
                contender.tile,
                (contender.variant, contender.problem.operator),
                contender.variant,
            )
            return Timing(next((next(series[it]) for it in names if it in series), 100), spread)

        settings = Settings(**{"variants": ("tiled", "torch"), **settings})
        return tune(workloads, [CONFIG], settings, device, timer)

    return run_tune


@pytest.fixture
def calls(device):
    """What a call of the layer runs. Its result must be right."""

    def calls(workload=DEPTHWISE, batch=2, variant=None, config=CONFIG):
        operands, options = (
            workload.with_batch(batch).operands(config, device),
            workload.case.options,
        )
        with sepconv.record() as recorded:
            output = call_public_function(operands, options, variant)
        assert_matches(output, expect(operands, options, Arithmetic(tf32=True, stepwise=True)))
        return recorded

    return calls


def entry(variant="tiled", tile="", batch=2, layer=LAYER):
    return Entry(layer, batch, variant, f"{variant}_depthwise", tile, 1.0, 2.0)


def stored():
    return [(it.batch, it.variant, it.tile) for it in read_table(table_path(GPU))]


def test_auto_follows_the_winner_at_any_batch_and_a_forced_variant_does_not(run_tune, calls, tiles):
    assert calls()[0].variant == "register"
    assert run_tune({tiles[0]: 60, tiles[1]: 50}) == (0, 0)
    assert read_table(table_path(GPU)) == [
        Entry(LAYER, 2, "tiled", "tiled_depthwise", tiles[1], 50, 100)
    ]
    followed = [calls(batch=batch)[0] for batch in (1, 2, 7)]
    assert {(it.plan.tile, it.reason) for it in followed} == {
        (tiles[1], "the tuning table (batch 2) chose it")
    }
    assert len({instantiation(call.plan) for call in followed}) == 1
    (forced,) = calls(variant="tiled")
    assert forced.reason == "requested" and forced.plan.tile != tiles[1]
    assert "table" not in calls(config="float32/nhwc")[0].reason


@pytest.mark.parametrize(
    ("times", "spread"),
    [([98], 0.0), ([85], 0.1), ([50, 100, 100, 100], 0.0), ([50, 50, 101, 50], 0.0)],
    ids=["small gain", "wide spread", "lucky once", "unsteady"],
)
def test_the_rules_stay_unless_clearly_beaten(run_tune, calls, tiles, times, spread):
    run_tune({tiles[0]: times}, spread=spread)
    assert stored() == [(2, "rules", "")]
    (call,) = calls()
    assert call.variant == "register" and "table (batch 2) keeps the rules' choice" in call.reason


def test_the_nearest_batch_decides_even_where_the_rules_won(run_tune, calls):
    run_tune({"torch": 50}, [DEPTHWISE.with_batch(1)], variants=["torch"])
    run_tune({}, [DEPTHWISE.with_batch(16)], variants=["torch"])
    assert [calls(batch=n)[0].variant for n in (1, 3, 5, 40)] == ["torch"] * 2 + ["register"] * 2


@pytest.mark.parametrize("check_all", [False, True])
def test_a_wrong_plan_is_reported_and_never_stored(run_tune, tiles, monkeypatch, capsys, check_all):
    tiled = VARIANTS["tiled"]

    def with_another_activation(problem, device):
        relu = {"kDepthwiseActivation": "Activation::kRelu"}
        for plan in tiled.candidates(problem, device):
            yield replace(plan, constants=plan.constants | relu) if plan.tile == tiles[0] else plan

    monkeypatch.setitem(VARIANTS, "tiled", replace(tiled, candidates=with_another_activation))
    times = {tiles[0]: 200 if check_all else 10, tiles[1]: 50}
    assert run_tune(times, check_all=check_all).wrong == 1
    assert f"({tiles[0]}): wrong result" in capsys.readouterr().out
    assert stored() == [(2, "tiled", tiles[1])]


def test_a_separable_layer_is_split_into_its_tuned_stages(run_tune, calls):
    assert [call.variant for call in calls(SEPARABLE)] == ["fused"]
    run_tune({("tiled", "pointwise"): 50, "two stages": 80}, [SEPARABLE])
    assert [call.variant for call in calls(SEPARABLE)] == ["register", "tiled"]
    assert all("tuning table" in call.reason for call in calls(SEPARABLE))


def test_a_brief_launch_is_not_traded_for_two_calls(run_tune, calls):
    run_tune(
        {"fused": 10, "two stages": 5, ("torch", "separable"): 5}, [SEPARABLE], variants=["torch"]
    )
    assert [call.variant for call in calls(SEPARABLE)] == ["fused"]


def test_an_entry_holds_only_for_its_tf32_setting(run_tune, calls, limits):
    if not limits.has_tensor_cores:
        pytest.skip("the GPU has no TF32")
    pointwise = SEPARABLE.stages()[1]
    run_tune({"tiled": 50}, [pointwise], tf32=False)
    assert "table" not in calls(pointwise)[0].reason
    with tf32_set(False):
        assert calls(pointwise)[0].variant == "tiled"


def test_results_are_saved_as_they_come_and_merged(run_tune, monkeypatch):
    store(GPU, entry(batch=1))
    store(GPU, entry(batch=3))
    rotation = run.rotation

    def failing(operands, problem):
        failure = {3: torch.OutOfMemoryError, 5: KeyboardInterrupt}.get(len(operands.input))
        if failure:
            raise failure
        return rotation(operands, problem)

    monkeypatch.setattr(run, "rotation", failing)
    assert run_tune({}, [DEPTHWISE.with_batch(3)], variants=[]) == (0, 1)
    with pytest.raises(KeyboardInterrupt):
        run_tune({}, [DEPTHWISE.with_batch(n) for n in (4, 5)], variants=[])
    assert stored() == [(1, "tiled", ""), (3, "tiled", ""), (4, "rules", "")]


def test_writers_at_the_same_time_lose_nothing():
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda batch: store(GPU, entry(batch=batch)), range(1, 41)))
    assert len(stored()) == 40


@pytest.mark.parametrize("release", RELEASES, ids=lambda it: it.name)
def test_a_releases_table_is_read_whole_and_followed(release, calls):
    content = (release / "tuning.json").read_bytes()
    table_path(GPU).parent.mkdir(parents=True)
    table_path(GPU).write_bytes(content)
    assert [it._asdict() for it in read_table(table_path(GPU))] == json.loads(content)["entries"]
    assert [it.variant for it in calls()] == ["torch"]


def test_a_failed_write_leaves_the_old_table(monkeypatch):
    store(GPU, entry(batch=1))

    def full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        store(GPU, entry(batch=2))
    assert stored() == [(1, "tiled", "")]
    assert list(table_path(GPU).parent.iterdir()) == [table_path(GPU)]


def test_a_table_is_private_and_serves_one_gpu_model(calls):
    store("Another GPU", entry())
    path = table_path("Another GPU")
    assert [it.stat().st_mode & 0o077 for it in (path, *path.parents[:2])] == [0, 0, 0]
    assert calls()[0].variant == "register"


def test_a_dry_run_logs_every_time_and_stores_nothing(run_tune, tiles, tmp_path):
    run_tune({tiles[0]: 50}, [DEPTHWISE, DEPTHWISE], dry_run=True, log=tmp_path / "log")
    (line,) = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert line["trials"][0]["variant"] == "register" and line["trials"][-1]["variant"] == "torch"
    assert {trial["tile"] for trial in line["trials"]} > set(tiles)
    assert [(it["tile"], it["us"]) for it in line["trials"] if it["won"]] == [(tiles[0], 50)]
    assert not table_path(GPU).exists()


@pytest.mark.parametrize(
    ("stale", "variant", "reason"),
    [
        (entry(tile="gone"), "tiled", "rule replaces a tile that is not on offer"),
        (entry("gone"), "auto", ""),
        (entry("fused"), "auto", ""),
        (entry("two stages"), "auto", ""),
    ],
)
def test_what_is_not_on_offer_falls_back_to_a_rule(calls, stale, variant, reason):
    (expected,) = calls(variant=variant)
    store(GPU, stale)
    forget_routes()
    (call,) = calls()
    assert call.plan == expected.plan
    assert reason in call.reason if reason else "table" not in call.reason


def document(**changes):
    return json.dumps({"format": 1, "entries": [entry()._asdict() | changes]}).encode()


UNUSABLE = {
    "empty": (b"", "damaged"),
    "cut off": (document()[:-9], "damaged"),
    "binary": (b"\xff\x00\xfe\x01\x80", "damaged"),
    "nested": (b"[" * 100_000, "damaged"),
    "a list": (b"[]", "damaged"),
    "no list": (b'{"format": 1, "entries": {}}', "damaged"),
    "batch 0": (document(batch=0), "damaged"),
    "tile": (document(tile=["a"]), "damaged"),
    "escape": (document(tile="\x1b[2J"), "damaged"),
    "newer": (b'{"format": 2}', "has format 2, and this sepconv reads format 1"),
}


@pytest.mark.parametrize(("content", "message"), UNUSABLE.values(), ids=UNUSABLE)
def test_an_unusable_table_is_named_once_and_left_alone(run_tune, calls, capsys, content, message):
    store(GPU, entry())
    table_path(GPU).write_bytes(content)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [calls(batch=n)[0].variant for n in (1, 2)] == ["register"] * 2
    (warning,) = (str(it.message) for it in caught if "tuning table" in str(it.message))
    assert message in warning
    for write in (lambda: run_tune({}), lambda: store(GPU, entry())):
        with pytest.raises(TableError, match=message):
            write()
    assert main(["tune", "--list"]) == 2 and message in capsys.readouterr().err
    assert table_path(GPU).read_bytes() == content


def test_list_and_clear(calls, capsys):
    store(GPU, entry(tile="box"))
    assert main(["tune", "--list"]) == 0
    assert f"{LAYER}, batch 2: tiled_depthwise (box), 1.0 us" in capsys.readouterr().out
    assert calls()[0].variant == "tiled"
    assert main(["tune", "--clear"]) == 0 and main(["tune", "--list"]) == 0
    assert "There is no tuning table" in capsys.readouterr().out
    forget_routes()
    assert calls()[0].variant == "register"


def test_clear_leaves_what_is_not_a_table(capsys):
    store(GPU, entry())
    mine = table_path(GPU).with_name("my-results.json")
    mine.write_text("[1, 2]")
    assert main(["tune", "--clear"]) == 2
    assert "my-results.json" in capsys.readouterr().err
    assert list(mine.parent.iterdir()) == [mine]


def test_a_narrower_run_keeps_a_stored_winner(run_tune, tiles):
    run_tune({tiles[0]: 50})
    before = stored()
    run_tune({tiles[0]: 50}, variants=["torch"])
    assert stored() == before == [(2, "tiled", tiles[0])]


def test_without_a_gpu_tune_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["tune", "--workload", "kb82"]) == 2
    assert "CUDA GPU, and there is none" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--workloads absent.toml", "absent.toml cannot be read"),
        ("--workload kb82 --size 64", "needs --model"),
        ("--workload kb82 --batch 0", "'0' is not an integer from 1"),
        ("--clear --workload kb82", "take no workloads"),
    ],
)
def test_mistaken_options(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["tune", *arguments.split()])
    assert message in capsys.readouterr().err


@pytest.mark.gpu
def test_the_command_on_a_gpu(run_python, tmp_path):
    code = """
import sepconv
from sepconv.bench.workloads import select_workloads
from sepconv.cli import main
from sepconv.verify.cases import call_public_function

assert main(["tune", "--workload", "bifpn_64", "--batch", "8", "--check-all"]) == 0
(workload,) = select_workloads(["bifpn_64"])
with sepconv.record() as calls:
    call_public_function(workload.operands("float32/nchw", "cuda"), workload.case.options, None)
assert calls and all("tuning table (batch 8)" in call.reason for call in calls), calls
"""
    run_python(code, SEPCONV_CACHE_DIR=str(tmp_path))
    (path,) = Path(tmp_path, "tuning").iterdir()
    assert json.loads(path.read_text())["gpu"] == torch.cuda.get_device_name()
    entries = read_table(path)
    assert len(entries) == 3 and all(0 < it.us <= it.rules_us for it in entries)


def test_the_first_call_builds_for_every_tuned_batch(limits):
    problem = Workload("g", "pw", Case("pointwise", (1, 16, 224, 224), (1, 1), 1, 96)).problem(
        CONFIG
    )
    *_, plan = VARIANTS["fused"].candidates(problem.with_batch(64), limits)
    layer = layer_key(problem)
    store(GPU, Entry(layer, 1, "torch", "", "", 1, 2))
    store(GPU, Entry(layer, 64, "fused", plan.kernel.name, plan.tile, 1, 2))
    assert instantiation(plan) in map(instantiation, plans_for_any_batch(problem, limits))
