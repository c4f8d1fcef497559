"""Finds the functions in a cuda.h that may take device memory, and that nobody has accounted for."""

import re
from pathlib import Path

from harness import exported_names

SUSPECT_NAME = re.compile(
    r"Alloc|Create|Load|Import|Instantiate|Upload|Reserve|Retain|Register|Open|Map|Bind|SetLimit|Launch"
    r"|Prefetch|Restore|Clone|Add\w*Node|SetParams|ExportTable"
)


def suspects(header):
    """By their names, or because their documentation lists CUDA_ERROR_OUT_OF_MEMORY."""
    parts = re.split(r"CUresult\s+CUDAAPI\s+(cu[A-Za-z0-9]+)", header)
    documented = zip(parts[1::2], parts[::2], strict=False)
    return {
        name
        for name, before in documented
        if SUSPECT_NAME.search(name) or "CUDA_ERROR_OUT_OF_MEMORY" in before.rpartition("/**")[2]
    }


def excused():
    names = set()
    for paragraph in Path(__file__).with_name("uncounted_calls.txt").read_text().split("\n\n"):
        assert paragraph.startswith("# "), "each group needs a reason"
        names |= set(re.sub(r"(?m)^#.*", "", paragraph).split())
    return names


def unaccounted(header):
    return sorted(suspects(header) - excused() - {name.split("_")[0] for name in exported_names()})
