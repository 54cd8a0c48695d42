"""Which generation a measured GPU belongs to, and which generations the tests compile for."""

import re

from sepconv.bench.results import Results

HOPPER = 90
COMPILED_FOR = {
    75: "Turing: T4, RTX 20",
    80: "Ampere: A100",
    86: "Ampere: A10, RTX 30",
    89: "Ada: L4, L40S, RTX 40",
    HOPPER: "Hopper: H100, H200",
    100: "Blackwell: B200",
    120: "Blackwell: RTX 50",
}


def architecture_of(results: Results) -> int | None:
    """Runs need not record it, and then only the name can tell."""
    by_name = HOPPER if re.search(r"\bH[12]00\b", results.gpu) else None
    return next((run.architecture for run in results.runs.values() if run.architecture), by_name)
