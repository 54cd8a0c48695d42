"""The text a compiler is given: the files of kernels/, and one generated instantiation."""

from functools import cache
from pathlib import Path

from sepconv.plan import Plan

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the kernels inside the package, and a checkout beside it.
KERNEL_DIR = (
    _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"
)


def read_files(folder: Path, *patterns: str) -> dict[str, str]:
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern))
    return {path.name: path.read_text(encoding="utf-8") for path in paths}


@cache
def kernel_files() -> dict[str, str]:
    return read_files(KERNEL_DIR, "*.cu", "*.cuh")


def instantiation(plan: Plan) -> str:
    return (
        f'#include "{plan.kernel.file}"\n'
        "using namespace sepconv;\n"
        f"{config(plan)}"
        f"using Kernel = {plan.kernel.template}<Config>;\n"
        f"{entry_point(plan)}"
    )


def entry_point(plan: Plan) -> str:
    return f"SEPCONV_{'PAIRED_' * plan.is_paired}KERNEL({plan.kernel.name}, Kernel)\n"


def config(plan: Plan) -> str:
    members = "\n".join(_member(name, value) for name, value in plan.constants.items())
    return f"struct Config {{\n{members}\n}};\n"


def _member(name: str, value: int | bool | str) -> str:
    if not name.startswith("k"):
        return f"  using {name} = {value};"
    literal = str(value).lower() if isinstance(value, bool) else value
    return f"  static constexpr auto {name} = {literal};"
