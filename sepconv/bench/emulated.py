"""What a run does without a GPU: it checks small copies of its layers, and times nothing."""

import os
from collections.abc import Sequence
from unittest.mock import patch

from sepconv.bench.markdown import one_line
from sepconv.bench.measure import check, variants_for
from sepconv.bench.results import is_wrong
from sepconv.bench.step import check_step
from sepconv.bench.tasks import LayerTask

_CHANNELS, _SIZE = 8, 16


def check_on_emulator(tasks: Sequence[LayerTask]) -> int:
    """Returns the number of wrong results."""
    print("Checking the variants on the CPU emulator, with each workload cut down to size")
    wrong = 0
    with patch.dict(os.environ, SEPCONV_EMULATE="1"):
        for number, task in enumerate(tasks, 1):
            small, config = task.workload.shrunk(_CHANNELS, _SIZE), task.config
            if task.is_step:
                checks = {"auto": check_step(small, config, "cpu")}
            else:
                call = small.operands(config, "cpu"), small.case.options
                checks = {name: check(*call, name) for name in variants_for(small, config)}
            wrong += sum(is_wrong(it.failure) for it in checks.values())
            verdicts = ", ".join(f"{name} {it.failure or 'ok'}" for name, it in checks.items())
            print(one_line(f"[{number}/{len(tasks)}] {task.title}: {verdicts}"), flush=True)
    return wrong
