"""The rewrite under torch.compile."""

import pytest
import torch
from torch import nn

import sepconv
from sepconv.fusion import backend, fuse
from tests.fusing import CHANNELS, Net, assert_matches, residual_block, written_graphs

pytestmark = pytest.mark.usefixtures("naive_in_true_float32", "nothing_compiled")


@pytest.fixture
def model(device):
    return Net(residual_block).to(device)


@pytest.fixture
def x(randn):
    return randn(2, CHANNELS, 6, 8)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_gets_the_fused_graph(mode, model, x):
    fused = fuse(model)
    compiled = torch.compile(fused, fullgraph=True, mode=mode)
    with written_graphs() as graphs, torch.no_grad():
        assert_matches(compiled, model, x)
        for _ in range(4):  # CUDA graphs warm up, record and replay
            for it in (fused, model):
                it.bn.running_mean.add_(0.25)
            torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)
    assert graphs == [["convolve_as_laid_out"]]


def test_cuda_graphs_would_not_copy_folded_weights(model, x, monkeypatch):
    from torch._inductor import compile_fx

    seen = []

    def spy(module, inputs, static_input_idxs, **options):
        seen.append((len(inputs), len(static_input_idxs)))
        return module.forward

    def inductor(module, inputs):
        return compile_fx.compile_fx(module, inputs, inner_compile=spy)

    with torch._functorch.config.patch(enable_autograd_cache=False):
        assert_matches(torch.compile(fuse(model), backend=inductor), model, x)
    assert seen == [(5, 4)]


@pytest.mark.parametrize("dynamic", [None, True])
def test_sizes_vary(dynamic, model, randn):
    compiled = torch.compile(fuse(model), fullgraph=True, dynamic=dynamic, backend="aot_eager")
    with written_graphs() as graphs:
        for size in range(3, 7):
            assert_matches(compiled, model, randn(size, CHANNELS, size + 6, size + 7))
    assert len(graphs) <= 2
    assert not any("batch_norm" in graph for graph in graphs)


def test_many_models_do_not_share_dynamos_limit(model, x):
    with written_graphs() as graphs:
        for batch in range(1, 11):
            compiled = torch.compile(fuse(model), fullgraph=True, backend="eager")
            compiled(x[:1].expand(batch, -1, -1, -1))
    assert graphs == [["convolve_as_laid_out"]] * 10


def test_autocast(model, x):
    compiled = torch.compile(fuse(model), fullgraph=True, backend="aot_eager")
    with torch.autocast(x.device.type, torch.float16):
        assert_matches(compiled, model, x, tolerance=2e-2)


def test_inside_a_larger_model_only_its_own_weights_are_folded(model, x):
    whole = nn.Sequential(fuse(model), fuse(model), model)
    with written_graphs() as graphs, torch.no_grad():
        compiled = torch.compile(whole, fullgraph=True, backend="aot_eager")
        assert_matches(compiled, nn.Sequential(model, model, model), x)
    assert graphs[0].count("batch_norm") == 2


def test_a_fused_backbone_under_a_head_that_trains(model, x):
    whole = nn.Sequential(fuse(model), Net(residual_block).to(x.device).train())
    weights = [whole[1].dw.weight, whole[1].bn.bias]
    compiled = torch.compile(whole, fullgraph=True, backend="aot_eager")
    with written_graphs() as graphs:
        ours = torch.autograd.grad(compiled(x).sin().sum(), weights)
    assert graphs[0].count("convolve_as_laid_out") == 1
    theirs = torch.autograd.grad(whole[1](model(x)).sin().sum(), weights)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("prepare", [lambda model: model, sepconv.convert, fuse])
def test_backend(prepare, model, x):
    compiled = torch.compile(
        prepare(model), backend=backend, fullgraph=True, mode="reduce-overhead"
    )
    with written_graphs() as graphs, torch.no_grad():
        assert_matches(compiled, model, x)
    (graph,) = graphs
    assert graph.count("convolve_as_laid_out") == 1 and "batch_norm" not in graph


@pytest.mark.slow
def test_backend_sees_the_steps_of_a_fused_optimiser(model, x):
    compiled = torch.compile(model, backend=backend)
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)
    for _ in range(3):
        with torch.no_grad():
            assert_matches(compiled, model, x)
        model(x).square().mean().backward()
        optimiser.step()


def test_backend_sees_edits_that_pytorch_does_not_record(model, x):
    compiled = torch.compile(model, backend=backend)
    with torch.no_grad():
        assert_matches(compiled, model, x)
        model.train()(3 * x + 1)  # which moves the norms' statistics
        assert_matches(compiled, model.eval(), x)
        for parameter in model.parameters():
            parameter.data.mul_(1.5)
        assert_matches(compiled, model, x)


def test_backend_keeps_the_weights_of_alike_models_apart(x):
    models = [Net(residual_block).to(x.device) for _ in range(2)]
    with written_graphs() as graphs, torch.no_grad():
        for model in models * 2:
            assert_matches(torch.compile(model, backend=backend), model, x)
    assert len(graphs) == 1
