"""Julia opens every library with RTLD_DEEPBIND."""

import pytest
from harness import CACHE, FIXTURES, script
from real import RUNTIME_13, on_real_driver

RUNTIME = RUNTIME_13 / "libcudart.so.13"


def julia(code):
    return [CACHE / "julia/bin/julia", "--startup-file=no", "-e", code]


def opened_by_python(*libraries):
    opened = ", ".join(f"CDLL('{library}', os.RTLD_DEEPBIND)" for library in libraries)
    return script(f"print([{opened}][-1].cudaGetDeviceCount(byref(c_void_p())))")


@pytest.mark.parametrize(
    "command",
    [
        opened_by_python(RUNTIME),
        opened_by_python(FIXTURES / "libgreedy_hardened.so", RUNTIME),
        julia(f'print(ccall((:cudaGetDeviceCount, "{RUNTIME}"), Cint, (Ref{{Cint}},), 0))'),
    ],
    ids=["python", "after a linked library", "julia"],
)
def test_a_deep_bound_runtimes_cuinit_failure_is_logged(machine, command):
    result = on_real_driver(machine, command, log_format="json", CUDA_VISIBLE_DEVICES="")
    [event] = result.events("failed")
    assert (result.words, event["call"], event["code"]) == (["100"], "cuInit", 100)
    assert "libcudart" in event["stack"][0]


def test_so_is_that_of_a_library_linked_to_the_real_driver(machine):
    command = script(f"CDLL('{FIXTURES}/libgreedy_hardened.so', os.RTLD_DEEPBIND).fill()")
    result = on_real_driver(machine, command, log_format="json", CUDA_VISIBLE_DEVICES="")
    assert [result.events("failed")[0][key] for key in ("call", "code")] == ["cuInit", 100]


@pytest.mark.parametrize("kind", ["opening", "linked"])
def test_a_library_that_julia_calls_is_capped(machine, kind):
    code = f'print(ccall((:fill, "{FIXTURES}/libgreedy_{kind}.so"), Cint, ()))'
    assert machine.run(julia(code), limit="2G").words == ["1"]


def test_julia_without_cuda_behaves_the_same_and_loads_no_driver(machine):
    code = 'using LinearAlgebra, Libdl; print(det([2. 0; 0 3]), " ", any(contains("libcuda"), dllist()))'
    result = machine.run(julia(code), limit="2G")
    assert (result.out, result.err) == ("6.0 false", "")
