"""The examples in the documentation run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page", ["README.md", "docs/usage.md", "docs/convert.md", "docs/verify.md"]
)
def test_examples_run(page, monkeypatch):
    monkeypatch.delenv("SEPCONV_EMULATE")
    monkeypatch.chdir(ROOT)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})
