"""Checks the hook table against whichever driver is loaded, and prints what that driver resolves.

Run it with gpuguard preloaded. Its arguments are the header folder and gpuguard's exported names.
"""

import json
import re
import sys
from ctypes import byref, c_int
from pathlib import Path

from client import address, cuda, place_of, resolve, unguarded

headers, *exports = sys.argv[1:]
text = "".join(Path(headers, f"cuda{part}Typedefs.h").read_text() for part in ("", "GL", "VDPAU"))
rows = re.findall(r"\*PFN_(cu\w+?)_v(\d+)", text)
newest = c_int()
cuda().cuDriverGetVersion(byref(newest))
thresholds = {int(version) for _, version in rows} | {newest.value}
versions = sorted(v for threshold in thresholds for v in (threshold - 10, threshold) if v <= newest.value)
hooked_bases = {name.split("_")[0] for name in exports}
real_resolver = unguarded("cuGetProcAddress_v2")

symbols = {}
for base in sorted({base for base, _ in rows} | hooked_bases):
    for version in versions:
        for flags in (0, 1, 2):
            key = f"{base} {version} {flags}"
            real, ours = resolve(base, version, flags, real_resolver), resolve(base, version, flags)
            symbols[key] = symbol = real and place_of(real)[1]
            if real is None or base not in hooked_bases:
                assert ours == real, key
                continue
            # dlsym gives one wrapper for each row and real function, so this proves that the row is right.
            assert symbol in exports, (key, symbol)
            assert ours == address(getattr(cuda(), symbol)) != real, (key, symbol)
print(json.dumps(symbols))
