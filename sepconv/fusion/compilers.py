"""How torch.compile hands a graph to the rewrite."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import GraphModule


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`torch.compile(model, backend="sepconv")`: our rewrite, then Inductor."""
    return fuse_graph(module, inputs, torch._TorchCompileInductorWrapper(mode, options, None))


def rewrite_current_graph(owned: Collection[int]) -> None:
    """While Dynamo traces, puts the rewrite in front of the backend of this one graph.

    Dynamo inlines a compiled function and ignores its backend, and it has no public hook here.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslator

    output = InstructionTranslator.current_tx().output
    compiler = output.compiler_fn
    output.compiler_fn = lambda module, inputs: fuse_graph(module, inputs, compiler, owned)


def fuse_graph(
    module: GraphModule, inputs: Sequence[Any], compiler: Any, owned: Collection[int] | None = None
) -> Callable[..., Any]:
    from sepconv.fusion.rewrite import rewrite  # which imports Dynamo, and that takes seconds

    if module.meta.get("is_fused"):
        return compiler(module, inputs) if compiler else module.forward
    return rewrite(module, inputs, compiler, owned)
