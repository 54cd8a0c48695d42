"""Whether the problem's code will still work inside an export, away from its folder."""

import ast
import builtins
import symtable
import sys
from collections.abc import Collection, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from sepconv.errors import ProblemFileError
from sepconv.problem_file import ProblemFile


def check_imports(file: ProblemFile, statements: Sequence[ast.stmt]) -> None:
    for statement in statements:
        for node in ast.walk(statement):
            for name in _imported_packages(node):
                if name == "sepconv" or _is_beside(file.path, name):
                    raise ProblemFileError(
                        f"it imports {name}, but the export must stand alone; copy in what it uses"
                    )


def check_names(file: ProblemFile, own_source: str, reserved: Collection[str]) -> None:
    """The problem shares its globals with `own_source`, the Python that the export adds.

    Values decide, since the text hides what a `*` imports, and `import torch` twice is no clash.
    """
    tree, theirs = ast.parse(file.source), vars(file.module)
    shared = vars(builtins) | _imported_values(ast.parse(own_source))
    clashes = {name for it in ast.walk(tree) if isinstance(it, ast.Global) for name in it.names}
    clashes |= {name for name in theirs if name not in shared or theirs[name] is not shared[name]}
    clashes &= {*_global_names(own_source), *reserved}
    if not clashes:
        return
    name = min(clashes)
    has_star = any(isinstance(it, ast.alias) and it.name == "*" for it in ast.walk(tree))
    way_out = "rename it, or replace `import *` by the names in use" if has_star else "rename it"
    raise ProblemFileError(f"the export needs the name {name} for itself; {way_out}")


def _global_names(source: str) -> set[str]:
    """Those that the source binds or reads."""
    names = set()
    tables = [symtable.symtable(source, "export", "exec")]
    for table in tables:
        tables += table.get_children()
        names |= {it.get_name() for it in table.get_symbols() if it.is_global()}
    return names


def _imported_values(tree: ast.Module) -> dict[str, object]:
    """Imports nothing: the problem cannot hold a value from a module that is not loaded."""
    values: dict[str, object] = {}
    for node in tree.body:
        if isinstance(node, ast.Import):
            values |= {it.name: sys.modules[it.name] for it in node.names if it.name in sys.modules}
        elif isinstance(node, ast.ImportFrom) and (module := sys.modules.get(node.module or "")):
            values |= {it.name: getattr(module, it.name) for it in node.names}
    return values


def _is_beside(path: Path, package: str) -> bool:
    """A bare folder counts only if nothing installed has its name."""
    found = PathFinder.find_spec(package, [str(path.resolve().parent)])
    return found is not None and bool(found.origin or not PathFinder.find_spec(package))


def _imported_packages(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [it.name.partition(".")[0] for it in node.names]
    if isinstance(node, ast.ImportFrom) and node.module:
        return [node.module.partition(".")[0]]
    return []
