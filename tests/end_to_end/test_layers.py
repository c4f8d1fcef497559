"""The product's folders include one another only in the order that the manual states."""

import re

from harness import ROOT

TABLE = (ROOT / "docs/architecture.md").read_text().split("\n## ")[1]
LAYERS = re.findall(r"^\| `([a-z/]+)/` \|", TABLE, re.MULTILINE)


def layer_of(path):
    return "tools" if path.startswith("tools/") else path.rpartition("/")[0]


def test_includes_point_one_way():
    includes = {
        (layer_of(str(path.relative_to(ROOT))), layer_of(included))
        for top in {layer.split("/")[0] for layer in LAYERS}
        for pattern in ("*.h", "*.cpp")
        for path in (ROOT / top).rglob(pattern)
        for included in re.findall(r'^#include "(.+/.+)"', path.read_text(), re.MULTILINE)
    }
    assert {user for user, _ in includes} == set(LAYERS)
    assert [(user, used) for user, used in includes if LAYERS.index(used) > LAYERS.index(user)] == []
    assert [used for user, used in includes if user == "tools" and used.startswith("shim")] == []
