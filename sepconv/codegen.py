"""Writes the Python functions that repeated calls run.

Inside a model, other layers push our code out of the processor's caches, and a bytecode then takes
some 40 ns. With loops over operands and a function for each step, a call would take twice as long
as PyTorch's. So the guard, the allocation and the launch each write their few lines for one kind
of call, into a single function.
"""

from collections.abc import Callable, Sequence
from functools import cache
from string import Template
from typing import Any

from sepconv.runtime.backend import AddressLauncher, Launcher

Names = Sequence[str | None]  # the variables that hold a call's tensors; None for an absent one


class Code:
    """A function in the making. Values are bound to it, and never become text."""

    def __init__(self, *parameters: str) -> None:
        self._parameters = parameters
        self._lines: list[str] = []
        self._values: dict[str, object] = {}
        self._variables: dict[str, str] = {}  # by the expression that they were given

    def add(self, line: str, **values: object) -> None:
        """`$name` in the line stands for the value of that name."""
        names = {name: f"{name}_{len(self._lines)}" for name in values}
        self._values |= {names[name]: value for name, value in values.items()}
        self._lines.append(Template(line).substitute(names))

    def require(self, condition: str, **values: object) -> None:
        """The function returns None unless the condition holds."""
        self.add(f"if not ({condition}): return None", **values)

    def let(self, expression: str, **values: object) -> str:
        """A new variable with this value."""
        name = f"value_{len(self._lines)}"
        self.add(f"{name} = {expression}", **values)
        return name

    def once(self, expression: str, **values: object) -> str:
        """Like `let`, but an expression that has been computed before is not computed again."""
        if expression not in self._variables:
            self._variables[expression] = self.let(expression, **values)
        return self._variables[expression]

    def address(self, tensor: str) -> str:
        return self.once(f"{tensor}.data_ptr()")

    def launch(self, launcher: Launcher, operands: Names, output: str) -> None:
        if isinstance(launcher, AddressLauncher):
            addresses = [self.address(it) if it else "0" for it in (*operands, output)]
            self.add(f"$launch({listed(addresses)})", launch=launcher.at)
        else:
            self.add(f"$launch(({listed(operands)}), {output})", launch=launcher)

    def returning(self, result: str) -> Callable[..., Any]:
        body = "".join(f"    {line}\n" for line in (*self._lines, f"return {result}"))
        source = (
            f"def bind({', '.join(self._values)}):\n"
            f"  def generated({', '.join(self._parameters)}):\n{body}"
            "  return generated"
        )
        return _binder(source)(*self._values.values())


def listed(names: Names) -> str:
    return "".join(f"{name}, " for name in names)


def names_of(tensors: Sequence[object]) -> tuple[list[str], Names]:
    """A parameter for each place, and the names of the tensors that are present."""
    parameters = [f"tensor_{place}" for place in range(len(tensors))]
    pairs = zip(parameters, tensors, strict=True)
    return parameters, [None if tensor is None else name for name, tensor in pairs]


@cache
def _binder(source: str) -> Callable[..., Callable[..., Any]]:
    """Calls of one kind share their bytecode, which keeps it in the caches."""
    scope: dict[str, Any] = {}
    exec(compile(source, f"<{__name__}>", "exec"), scope)
    return scope["bind"]  # type: ignore[no-any-return]
