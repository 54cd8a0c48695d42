"""Draws from a Hypothesis strategy outside a test."""

import tempfile

from hypothesis import HealthCheck, Phase, configuration, given, settings
from hypothesis import seed as seeded
from hypothesis import strategies as st
from hypothesis.errors import Unsatisfiable


def sample[Drawn](strategy: st.SearchStrategy[Drawn], count: int, seed: int) -> list[Drawn]:
    """Up to `count` examples, the simplest first. A seed always gives the same ones."""
    examples: list[Drawn] = []

    @seeded(seed)
    @settings(
        max_examples=count,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def collect(example: Drawn) -> None:
        examples.append(example)

    # Hypothesis would otherwise leave a .hypothesis folder where the user stands.
    with tempfile.TemporaryDirectory() as home:
        configuration.set_hypothesis_home_dir(home)
        try:
            collect()
        except Unsatisfiable:
            return []
        finally:
            configuration.set_hypothesis_home_dir(None)
    return examples
