"""The whole rewrite of one captured graph."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor, nn
from torch._dynamo.source import LocalSource
from torch._guards import detect_fake_mode
from torch.fx import Graph, GraphModule, Node

from sepconv.fusion.builds import build_kernels
from sepconv.fusion.calls import CallWriter
from sepconv.fusion.chains import find_chains
from sepconv.fusion.channels_last import plan_channels_last, takes_any_layout
from sepconv.fusion.constants import find_constants
from sepconv.fusion.folded_weights import FoldedWeights
from sepconv.fusion.tidying import tidy
from sepconv.fusion.writer import Writer

Compiled = Callable[..., Any]
Compiler = Callable[[GraphModule, list[Any]], Compiled]


def rewrite(
    module: GraphModule,
    inputs: Sequence[Any],
    compiler: Compiler | None,
    owned: Collection[int] | None = None,
) -> Compiled:
    """Fuses Dynamo's graph and gives it to the compiler, or runs it as it is if there is none.

    The result takes the old graph's arguments. It keeps a fused model's folded weights outside the
    new graph, which so holds nothing that a compiler's cache could keep stale. Any other weights
    are folded on every call: optimisers and norms change them in ways that PyTorch does not record.
    """
    graph = module.graph
    places = {node: at for at, node in enumerate(graph.find_nodes(op="placeholder"))}
    tidy(graph)
    is_eager = compiler is None
    keeps_weights = is_eager or owned is not None
    writer = _write(graph, find_constants(graph, inputs, owned), is_eager, keeps_weights)

    results = [origin for origin in writer.inputs.values() if origin not in places]
    folding = writer.folding if keeps_weights else Graph()
    folding.output(tuple(results))
    weights = FoldedWeights(GraphModule(nn.Module(), folding).forward)
    sources = [places[node] for node in writer.sources]
    places |= {node: at for at, node in enumerate(results, len(inputs))}
    order = [places[origin] for origin in writer.inputs.values()]

    def arrange(*given: Any) -> list[Any]:
        known = (*given, *weights.of([given[at] for at in sources]))
        return [known[at] for at in order]

    if compiler is None:
        compiled = GraphModule(module, writer.main).forward
    else:
        module.graph, module.meta["is_fused"] = writer.main, True
        compiled = compiler(module, _examples(writer, arrange(*inputs)))
    return lambda *given: compiled(*arrange(*given))


def _write(graph: Graph, constants: set[Node], is_eager: bool, keeps_weights: bool) -> Writer:
    chains = find_chains(graph, constants, is_eager)
    chain_of = {node: chain for chain in chains for node in chain.nodes}
    writer = Writer(plan_channels_last(graph, chain_of), keeps_weights)
    calls = CallWriter(writer, constants, is_eager)
    for node in graph.nodes:
        if (chain := chain_of.get(node)) and node is chain.output:
            writer.replace(node, calls.write(chain))
        elif not chain:
            writer.copy(node, takes_any_layout(node))
    writer.drop_unused(constants)
    build_kernels(calls.expected)
    return writer


def _examples(writer: Writer, values: list[Any]) -> list[Any]:
    """Describes the inputs as Dynamo does, so that CUDA graphs read folded weights in place."""
    fake_mode = detect_fake_mode(values)
    assert fake_mode is not None
    examples = []
    for (node, origin), value in zip(writer.inputs.items(), values, strict=True):
        if origin.op != "placeholder":
            assert isinstance(value, Tensor)
            value = node.meta["example_value"] = fake_mode.from_tensor(value, static_shapes=True)
            node.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"}
        node._dynamo_source = getattr(origin, "_dynamo_source", LocalSource(node.name))
        examples.append(value)
    return examples
