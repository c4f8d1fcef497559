"""What the files of hardware cases share. With no argument, such a file lists its cases."""

import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from harness import Machine

SKIPPED = 77


def need(module):
    if not importlib.util.find_spec(module):
        sys.exit(SKIPPED)


def compiled(machine, compiler, source, *flags):
    if not shutil.which(compiler):
        sys.exit(SKIPPED)
    file = machine.folder / ("program.cu" if compiler == "nvcc" else "program.cpp")
    file.write_text(source)
    subprocess.run([compiler, file, *flags, "-o", machine.folder / "program"], check=True)
    return machine.folder / "program"


def main(cases):
    if len(sys.argv) == 1:
        print(*cases, sep="\n")
        return
    with tempfile.TemporaryDirectory() as folder:
        cases[sys.argv[1]](Machine(Path(folder), is_simulated=False))
