"""Copies a graph into two: one that folds weights, and one that runs with them."""

import torch
from torch.fx import Graph, Node

from sepconv.fusion.folding import widen
from sepconv.fusion.nodes import is_image, shape, strides
from sepconv.layout import suggests_channels_last


class Writer:
    def __init__(self, relaid: set[Node], keeps_weights: bool) -> None:
        """Unless it `keeps_weights`, the two are one graph, which folds on every call."""
        self.relaid = relaid  # old NCHW nodes that may now be channels-last
        self.main = Graph()
        self.folding = Graph() if keeps_weights else self.main
        self.inputs: dict[Node, Node] = {}  # the main graph's placeholders, and their origins
        self.sources: list[Node] = []  # the old placeholders that the folding graph takes
        self._values: dict[Node, Node] = {}  # for old nodes, those of the main graph
        self._constants: dict[Node, Node] = {}
        self._layouts: dict[tuple[Node, torch.memory_format, str], Node] = {}

    def copy(self, old: Node, takes_any_layout: bool = False) -> None:
        if old.op == "placeholder":
            self._values[old] = self._input(old.name, old)
            self._values[old].meta = dict(old.meta)
        else:
            read = self._values.__getitem__ if takes_any_layout else self.as_traced
            self._values[old] = self.main.node_copy(old, read)

    def replace(self, old: Node, new: Node) -> None:
        """The end of a chain. If it is relaid, it is certainly channels-last."""
        self._values[old], new.meta = new, dict(old.meta)
        if old in self.relaid:
            self._layouts[old, torch.channels_last, "contiguous"] = new

    def drop_unused(self, constants: set[Node]) -> None:
        for old, new in reversed(self._values.items()):
            if old in constants and not new.users:
                self.main.erase_node(new)
                self.inputs.pop(new, None)

    def as_traced(self, old: Node) -> Node:
        """The value in the layout that the model gave it."""
        if old not in self.relaid:
            return self._values[old]
        if not is_image(old, channels_last=True):
            return self._in_layout(old, torch.contiguous_format)
        # One channel or one pixel is contiguous in both layouts, but its strides still decide
        # the layout of a later result.
        was_channels_last = suggests_channels_last(shape(old), strides(old))
        layout = torch.channels_last if was_channels_last else torch.contiguous_format
        return self._in_layout(old, layout, "to")

    def in_channels_last(self, old: Node) -> Node:
        return self._in_layout(old, torch.channels_last)

    def constant(self, old: Node) -> Node:
        """The node in the folding graph."""
        if old not in self._constants:
            if old.op == "placeholder" and self.folding is self.main:
                new = self.main.call_function(widen, (self._values[old],))
            elif old.op == "placeholder":
                self.sources.append(old)
                new = self.folding.call_function(widen, (self.folding.placeholder(old.name),))
            else:
                new = self.folding.node_copy(old, self.constant)
            self._constants[old] = new
        return self._constants[old]

    def pass_on(self, result: Node) -> Node:
        """Makes a node of the folding graph an input of the main one."""
        if self.folding is self.main:
            return result
        return self._input(f"folded_{len(self.inputs)}", result)

    def _input(self, name: str, origin: Node) -> Node:
        last = next(reversed(self.inputs), None)
        with self.main.inserting_after(last) if last else self.main.inserting_before():
            new = self.main.placeholder(name)
        self.inputs[new] = origin
        return new

    def _in_layout(self, old: Node, layout: torch.memory_format, how: str = "contiguous") -> Node:
        if (old, layout, how) not in self._layouts:
            copy = self.main.call_method(how, (self._values[old],), {"memory_format": layout})
            self._layouts[old, layout, how] = copy
        return self._layouts[old, layout, how]
