"""Whichever driver call fails, ours or the program's, the cap holds and everything comes back."""

import re
import sys

import pytest
from harness import ROOT

TABLE = (ROOT / "shim/hooks/hook_table.h").read_text()
HANDLER_OF = dict(re.findall(r"HOOK\((cu[A-Z]\w+), *\w*, *\d+, *\w+, *(\w+)", TABLE))
OWN_CALLS = {
    name
    for header in ("driver.h", "nvml_reader.h")
    for name in re.findall(r"  OWN_CALL\(([^_)]+)", (ROOT / "shim/cuda" / header).read_text())
}


@pytest.mark.parametrize("traits", ["", "no-nvml"])
def test_a_failure_at_each_turn_of_each_call(machine, traits):
    command = [sys.executable, "-B", ROOT / "tests/support/tour.py", *OWN_CALLS | set(HANDLER_OF)]
    result = machine.run(command, limit="2G", log_level="off", GPUSIM_TRAITS=traits)
    assert result.err == ""
    struck = set(result.words)
    assert {HANDLER_OF[name] for name in struck & set(HANDLER_OF)} == set(HANDLER_OF.values())
    # This one is made only for a graph that is refused as it is instantiated.
    assert {name for name in OWN_CALLS - struck if name.startswith("cu")} == {"cuGraphExecDestroy"}
