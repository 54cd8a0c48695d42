"""Checks of a kernel's machine code."""

import re


def registers_touched_in_flight(assembly):
    """The operands of a warpgroup product that another instruction names before its wait."""
    in_flight, touched = set(), set()
    for line in assembly.splitlines():
        if product := re.search(r"HGMMA\.64x(\d+)x\S+ R(\d+), R(\d+)", line):
            columns, sums, fragment = map(int, product.groups())
            in_flight |= {*range(sums, sums + columns // 2), *range(fragment, fragment + 4)}
        elif "WARPGROUP.DEPBAR.LE gsb0, 0x0" in line:
            in_flight = set()
        else:
            touched |= in_flight & set(map(int, re.findall(r"\bR(\d+)", line)))
    return touched
