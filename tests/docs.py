"""The code in the manual, so that tests run what users read."""

import re

from tests.helpers import ROOT


def code_blocks(page):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run_blocks(*blocks, **given):
    """Runs the blocks in order, and returns the names that they define."""
    names = {"__name__": "__main__", **given}
    for block in blocks:
        exec(block, names)
    return names


CUSTOM_CELL = "".join(block for block in code_blocks("custom-cell.md") if "\nclass " in block)
_CELLS = run_blocks(CUSTOM_CELL)
MinimalGatedUnit, AttentiveRNN = _CELLS["MinimalGatedUnit"], _CELLS["AttentiveRNN"]
