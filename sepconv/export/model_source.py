"""The problem's own text, with Model renamed and its forward pass replaced.

Everything else stays as it is, so the constructor draws the same weights for any arguments.
"""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from sepconv.errors import ProblemFileError
from sepconv.export.standalone import check_imports, check_names
from sepconv.export.templates.forward import plain_conv_layers
from sepconv.problem_file import ProblemFile
from sepconv.problem_layers import OnMeta

EXTENSION = "conv_extension"
_RUN = "run_conv_layers"
_MAIN_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")
_CLASS_NAME = re.compile(rb"class[\s\\]+([^\s\\(:\[]+)")
_PRIVATE_NAME = re.compile(r"__\w*(?<!__)")


class _Edit(NamedTuple):
    start: int  # in bytes of UTF-8, as the syntax tree counts
    end: int
    text: str


def model_source(file: ProblemFile, own_source: str) -> str:
    """`own_source` is the Python that comes before it in the export."""
    tree, text = ast.parse(file.source), _Text(file.source)
    futures = [it for it in tree.body if getattr(it, "module", None) == "__future__"]
    guards = [it for it in tree.body if _is_main_guard(it)]
    kept = [it for it in tree.body if it not in futures and it not in guards]
    model, forward = _model_and_forward(kept)
    _check_renaming(kept, model)
    check_imports(file, kept)
    check_names(file, own_source, reserved=["ModelNew"])
    modules = _called_modules(forward)
    _check_layers(file, forward, modules)

    arguments = ", ".join([EXTENSION, _parameters(forward)[1], *map(ast.unparse, modules)])
    statements = _statements(forward)
    replaced = text.start(statements[0]), text.end(statements[-1])
    name = _CLASS_NAME.match(text.data, text.start(model))
    assert name is not None
    edits = [
        _Edit(*replaced, f"return {_RUN}({arguments})"),
        _Edit(*name.span(1), "ModelNew"),
        *(_Edit(text.start(it), text.end_of_statement(it), "") for it in (*futures, *guards)),
    ]
    # KernelBench puts lines before the file, where a __future__ import would be a syntax error.
    if any("annotations" in ast.unparse(it) for it in futures):
        edits += (_Edit(text.start(it), text.end(it), _quoted(it)) for it in _annotations(tree))
    edits += (_Edit(text.start(it), text.end(it), "ModelNew") for it in _uses_of_model(model))
    return text.edited(edits)


class _Text:
    def __init__(self, source: str) -> None:
        self.data = source.encode()
        self._lines = [0]
        for line in self.data.splitlines(keepends=True):
            self._lines.append(self._lines[-1] + len(line))

    def start(self, node: ast.stmt | ast.expr) -> int:
        return self._lines[node.lineno - 1] + node.col_offset

    def end(self, node: ast.stmt | ast.expr) -> int:
        assert node.end_lineno is not None and node.end_col_offset is not None
        return self._lines[node.end_lineno - 1] + node.end_col_offset

    def end_of_statement(self, node: ast.stmt) -> int:
        """Past any semicolon after it."""
        return len(self.data) - len(self.data[self.end(node) :].lstrip(b"; \t"))

    def edited(self, edits: list[_Edit]) -> str:
        """An edit inside another is dropped. Of two that start together, the first listed stays."""
        data, done = b"", 0
        for start, end, text in sorted(edits, key=lambda it: it.start):
            if start >= done:
                data, done = data + self.data[done:start] + text.encode(), end
        return (data + self.data[done:]).decode().strip("\n") + "\n"


def _is_main_guard(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.If) or statement.orelse:
        return False
    return ast.unparse(statement.test) in _MAIN_GUARDS


def _model_and_forward(statements: list[ast.stmt]) -> tuple[ast.ClassDef, ast.FunctionDef]:
    models = [it for it in statements if isinstance(it, ast.ClassDef) and it.name == "Model"]
    if len(models) != 1 or models[0].decorator_list:
        raise ProblemFileError("Model must be one undecorated class at the top level of the file")
    (model,) = models
    methods = [it for it in model.body if isinstance(it, ast.FunctionDef) and it.name == "forward"]
    if len(methods) != 1 or methods[0].decorator_list or len(_parameters(methods[0])) < 2:
        raise ProblemFileError("Model must define one undecorated forward(self, x) itself")
    if clashes := {EXTENSION, _RUN} & set(_parameters(methods[0])):
        raise ProblemFileError(f"the export needs the name {min(clashes)} for itself; rename it")
    return model, methods[0]


def _parameters(function: ast.FunctionDef) -> list[str]:
    return [it.arg for it in (*function.args.posonlyargs, *function.args.args)]


def _statements(function: ast.FunctionDef) -> list[ast.stmt]:
    return function.body[ast.get_docstring(function) is not None :]


def _uses_of_model(node: ast.AST) -> Iterator[ast.Name]:
    return (it for it in ast.walk(node) if isinstance(it, ast.Name) and it.id == "Model")


def _annotations(tree: ast.Module) -> Iterator[ast.expr]:
    for node in ast.walk(tree):
        if annotation := getattr(node, "annotation", None) or getattr(node, "returns", None):
            yield annotation


def _quoted(annotation: ast.expr) -> str:
    """The string that `from __future__ import annotations` makes of it."""
    return repr(ast.unparse(annotation))


def _check_renaming(statements: list[ast.stmt], model: ast.ClassDef) -> None:
    for statement in statements:
        if statement is not model and (use := next(_uses_of_model(statement), None)):
            raise ProblemFileError(f"line {use.lineno} uses Model, which the export will not have")
    for node in ast.walk(model):
        if not isinstance(node, ast.Attribute):
            continue
        if isinstance(node.ctx, ast.Store) and _PRIVATE_NAME.fullmatch(node.attr):
            raise ProblemFileError(
                f"line {node.lineno}: Python adds the class's name to {node.attr}, so ModelNew's "
                "attributes and state_dict would differ; start it with one underscore at most"
            )


def _called_modules(forward: ast.FunctionDef) -> list[ast.expr]:
    """In order. Tracing shows one set of constructor arguments; only the text shows them all."""
    owner, input, *_ = _parameters(forward)
    chains: dict[str, list[ast.expr]] = {input: []}

    def refusal(node: ast.stmt | ast.expr) -> ProblemFileError:
        return ProblemFileError(
            f"line {node.lineno}: forward may only pass its input through layers of Model, as in "
            f"`x = self.depthwise(x)`, but it has `{ast.unparse(node).splitlines()[0]}`"
        )

    def chain_of(node: ast.expr) -> list[ast.expr]:
        match node:
            case ast.Name(id=name) if name in chains:
                return chains[name]
            case (
                ast.Call(func=module, args=[inner], keywords=[])
                | ast.Call(func=module, args=[], keywords=[ast.keyword(arg="input", value=inner)])
            ) if _is_part_of(module, owner):
                return [*chain_of(inner), module]
        raise refusal(node)

    for statement in _statements(forward):
        match statement:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ):
                chains[name] = chain_of(value)
            case ast.Return(value=ast.expr() as value):
                return chain_of(value)
            case _:
                raise refusal(statement)
    raise refusal(forward)


def _is_part_of(node: ast.expr, owner: str) -> bool:
    match node:
        case ast.Attribute(value=whole) | ast.Subscript(value=whole, slice=ast.Constant()):
            return getattr(whole, "id", None) == owner or _is_part_of(whole, owner)
    return False


def _check_layers(file: ProblemFile, forward: ast.FunctionDef, called: list[ast.expr]) -> None:
    with OnMeta():
        model = file.build()
    modules = []
    for node in called:
        module = eval(ast.unparse(node), {_parameters(forward)[0]: model})
        if not isinstance(module, nn.Module):
            raise ProblemFileError(f"forward calls {ast.unparse(node)}, which is not a layer")
        modules.append(module)
    try:
        layers = plain_conv_layers(modules)
    except RuntimeError as error:
        raise ProblemFileError(str(error)) from error
    if layers != [model.get_submodule(it.name) for it in file.layers]:
        raise ProblemFileError("Model runs other layers than those that its forward names")
