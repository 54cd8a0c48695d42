"""SEPCONV_VARIANT, variant=, the hand-overs, and what record() says of them."""

import threading
from dataclasses import replace

import pytest
import torch

import sepconv
from sepconv import dispatch, runtime
from sepconv.variants import VARIANTS


@pytest.fixture
def separable(randn):
    def run(dtype=torch.float32, **options):
        tensors = randn(1, 4, 6, 6), randn(4, 1, 3, 3), randn(5, 4, 1, 1)
        with sepconv.record() as calls:
            sepconv.separable_conv2d(*(tensor.to(dtype) for tensor in tensors), **options)
        return calls

    return run


def variants(calls):
    return [call.variant for call in calls]


def test_the_variable_is_read_on_every_call_in_any_case(separable, monkeypatch):
    for setting, expected in [
        ("naive", ["naive"] * 2),
        ("FUSED", ["fused"]),
        (" Torch ", ["torch"]),
    ]:
        monkeypatch.setenv("SEPCONV_VARIANT", setting)
        assert variants(separable()) == expected
    monkeypatch.setenv("SEPCONV_VARIANT", "")
    assert separable() == separable(variant="auto")


def test_the_argument_wins(separable, monkeypatch):
    monkeypatch.setenv("SEPCONV_VARIANT", "tilde")
    assert variants(separable(variant="tiled")) == ["tiled"] * 2


def test_an_unknown_name_lists_the_valid_ones(separable, monkeypatch):
    monkeypatch.setenv("SEPCONV_VARIANT", "tilde")
    choices = "auto, naive, tiled, register, fused, tensorcore or torch"
    with pytest.raises(
        ValueError, match=f"SEPCONV_VARIANT='tilde' is not a variant; choose {choices}"
    ):
        separable()


def test_a_forced_variant_names_its_limit_and_auto_hands_over(separable, randn):
    with pytest.raises(sepconv.UnsupportedError, match=r"'fused'.*not torch.float64"):
        separable(torch.float64, variant="fused")
    with pytest.raises(sepconv.UnsupportedError, match="limited to 1073741824"):
        sepconv.depthwise_conv2d(
            randn(1, 1, 3, 3), randn(1, 1, 3, 3), stride=2**31, variant="naive"
        )
    calls = separable(torch.float64)
    assert calls and all((call.variant, call.kernel) == ("torch", None) for call in calls)
    assert "float64" in calls[0].reason


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_other_devices_go_to_pytorch(where, monkeypatch):
    monkeypatch.delenv("SEPCONV_EMULATE")
    layer = sepconv.SeparableConv2d(2, 3, 3, variant="fused", device=where)
    with sepconv.record() as calls:
        assert layer(torch.ones(1, 2, 5, 5, device=where)).shape == (1, 3, 3, 3)
    assert calls == [sepconv.Call("torch", None, f"the tensors are on {where}, not on a CUDA GPU")]


def test_a_mistyped_emulate_setting_is_refused(monkeypatch):
    monkeypatch.setenv("SEPCONV_EMULATE", "yes please")
    with pytest.raises(ValueError, match="SEPCONV_EMULATE"):
        sepconv.DepthwiseConv2d(1, 1)(torch.ones(1, 1, 1, 1))


def test_records_nest_and_see_other_threads(separable):
    with sepconv.record() as outer:
        inner = separable(variant="fused")
        thread = threading.Thread(target=separable, kwargs={"variant": "torch"})
        thread.start()
        thread.join()
    separable(variant="fused")
    assert (variants(inner), variants(outer)) == (["fused"], ["fused", "torch"])


def test_the_route_cache_is_bounded(randn, monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_ROUTES", 4)
    dispatch.forget_routes()
    for width in range(3, 12):
        sepconv.depthwise_conv2d(randn(1, 1, 3, width), randn(1, 1, 3, 3), variant="naive")
    assert len(dispatch.routes) == 4


def test_a_rocm_build_has_no_backend(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "ROCm" in runtime.backend_for.__wrapped__(torch.device("cuda", 0), False)


def test_importing_builds_nothing_and_leaves_cuda_alone(run_python, tmp_path):
    check = "import sepconv, torch; assert not torch.cuda.is_initialized()"
    run_python(check, SEPCONV_CACHE_DIR=str(tmp_path))
    assert not list(tmp_path.iterdir())


def test_a_variant_must_serve_both_stages():
    with pytest.raises(ValueError, match="'fused' needs a depthwise kernel or a sibling"):
        replace(VARIANTS["fused"], siblings={})
