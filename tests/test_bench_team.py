"""Two processes under torchrun share a run, and the results are merged by GPU model."""

import pytest

from sepconv.bench.store import load_folder
from sepconv.bench.team import own_gpu

pytestmark = pytest.mark.xdist_group("bench_team")

KERNELBENCH = [f"kb{number}" for number in range(82, 88)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("team")


@pytest.fixture(scope="module")
def output(root, torchrun):
    return torchrun("tests.bench_ranks", str(root), CUDA_VISIBLE_DEVICES="4,7")


def assert_whole(results, ranks):
    assert sorted(it.name for it in results.cells) == KERNELBENCH
    assert results.eager_calls and results.first_calls
    assert {run.rank for run in results.runs.values()} == ranks
    assert not any(run.unfinished for run in results.runs.values())


@pytest.mark.slow
def test_gpus_of_one_model_share_the_work(output, root):
    assert all(f"one host: rank {rank} measured 4, status 0" in output for rank in (0, 1))
    assert_whole(*load_folder(root / "one-host").values(), ranks={0, 1})


@pytest.mark.slow
def test_each_model_measures_everything(output, root):
    gpus = load_folder(root / "two-models")
    for rank in (0, 1):
        assert_whole(gpus[f"model-{rank}"], ranks={rank})
        assert f"[Model {rank}](model-{rank}.md)" in (root / "two-models/README.md").read_text()


def test_hosts_with_folders_of_their_own_resume_and_the_leader_gets_every_row(output, root):
    for line in (
        "cut off: rank 0 measured 4, status 2",
        "cut off: rank 1 measured 1, status 0",
        "resumed: rank 0 measured 0, status 0",
        "resumed: rank 1 measured 3, status 0",
    ):
        assert line in output
    assert_whole(*load_folder(root / "host-0").values(), ranks={0, 1})


def test_two_processes_on_one_gpu_are_refused(output, root):
    assert "one GPU: rank 0 measured 0, status 2" in output and not (root / "one-gpu").exists()


def test_nobody_waits_for_a_process_that_has_left(output):
    assert "deserted: rank 0 measured 0, status 2" in output


@pytest.mark.parametrize(("visible", "own"), [(None, "1"), ("3, 5", "5"), ("3", ""), ("", "")])
def test_a_process_takes_one_of_the_visible_gpus(visible, own):
    assert own_gpu(visible, 1) == own
