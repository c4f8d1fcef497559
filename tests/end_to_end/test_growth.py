import re

import pytest
from harness import FIXTURES

SWITCHES = {
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "XLA_REACTANT_GPU_PREALLOCATE": "false",
    "PJRT_ALLOCATOR_PREALLOCATE": "0",
    "CUDF_PANDAS_RMM_MODE": "cuda",
    "FLAGS_allocator_strategy": "auto_growth",
}
SHOW = f"print(*map(os.environ.get, {list(SWITCHES)}))"


@pytest.mark.parametrize("growth", ["on", "1", "paged", " Yes\r"])
def test_the_switches_are_set_before_python_copies_its_environment(machine, growth):
    assert machine.python(SHOW, growth=growth).words == list(SWITCHES.values())


@pytest.mark.parametrize("growth", [None, "off", "nonsense"])
def test_without_growth_only_the_jobs_marker_is_added(machine, growth):
    names = {entry.partition("=")[0] for entry in machine.run(["env", "-0"], growth=growth).out.split("\0")}
    assert names - machine.environment(growth=growth).keys() == {"GPUGUARD_TREE", ""}


def test_only_the_switches_are_added_even_in_bash(machine):
    def names(**settings):
        return set(machine.run(["bash", "-c", "compgen -e"], **settings).words)

    assert names(growth="on") - names(growth="off") == set(SWITCHES)


def test_the_users_own_choice_stands_and_info_says_what_applied(machine):
    chosen = {"TF_FORCE_GPU_ALLOW_GROWTH": "false", "CUDF_PANDAS_RMM_MODE": "pool"}
    result = machine.python(f"start(); {SHOW}", growth="on", log_level="info", **chosen)
    assert result.words == list((SWITCHES | chosen).values())
    assert "TensorFlow keeps your TF_FORCE_GPU_ALLOW_GROWTH=false" in result.err
    assert "JAX by its own switch" in result.err
    assert "headroom 1 GiB" in result.err


@pytest.mark.parametrize(
    ("framework", "library"),
    [
        (None, "numpy/core.so"),
        ("JAX", "jaxlib/_jax.so"),
        ("Reactant.jl", "lib/libReactantExtra.so"),
        ("PyTorch/XLA", "site-packages/_XLAC.cpython-311-x86_64-linux-gnu.so"),
        ("cudf.pandas", "pylibcudf/column.so"),
        ("Paddle", "paddle/libpaddle.so"),
    ],
)
def test_growth_set_late_reaches_getenv_and_warns_of_a_framework_that_needs_more(machine, framework, library):
    code = f"""
        import shutil
        os.mkdir(os.path.dirname('{library}'))
        CDLL(shutil.copy('{FIXTURES}/libinterposer.so', './{library}'))
        os.environ['GPUGUARD_GROWTH'] = 'on'
        start()
        getenv = CDLL(None).getenv
        getenv.restype = c_char_p
        print(getenv(b'TF_FORCE_GPU_ALLOW_GROWTH').decode(), figures()[1])
    """
    result = machine.python(code)
    assert result.words == ["true", "15360"]
    assert re.findall(r"too late for (\S+);", result.err) == ([framework] if framework else [])


def test_a_second_process_on_a_jetson_starts_cudnn_too(machine):
    session = """
        import subprocess, sys
        if start():
            sys.exit()
        available = figures()[0]
        reserve = 225 if available < 2048 else max(300, available // 20)
        allocate((available - reserve if reserve < available else available) * MIB)
        print(create_handle('libcudnn.so.9'), flush=True)
        if sys.argv[-1] != 'second':
            subprocess.run([*sys.orig_argv, 'second'])
    """
    jetson = {"GPUSIM_CARDS": "8G", "GPUSIM_TRAITS": "integrated,no-nvml", "GPUSIM_CUDNN": "420M"}
    assert machine.python(session, **jetson).words == ["4000", "4000"]
    assert machine.python(session, growth="on", **jetson).words == ["0", "0"]
