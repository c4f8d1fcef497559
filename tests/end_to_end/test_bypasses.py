"""Routes to the driver that do not lead through our exports."""

import os
import sys
import textwrap

import pytest
from harness import COMMAND, FIXTURES, LIBRARY, SIMULATOR

# ctypes always adds RTLD_NOW, and has no dlmopen.
PRELUDE = f"""
from ctypes import c_int, c_long
libc = CDLL(None)
libc.dlopen.restype = libc.dlmopen.restype = libc.dlvsym.restype = libc.dlsym.restype = c_void_p
OLDEST = b'{"GLIBC_2.2.5" if os.uname().machine == "x86_64" else "GLIBC_2.17"}'
def greedy(kind): return f'{FIXTURES}/libgreedy_{{kind}}.so'
def deep(name, mode=os.RTLD_NOW):
    return CDLL(name, handle=libc.dlopen(name.encode(), mode | os.RTLD_DEEPBIND))
def within(namespace, name, mode=os.RTLD_NOW):
    return CDLL(name, handle=libc.dlmopen(c_long(namespace), name.encode(), mode))
def apart(name, mode=os.RTLD_NOW): return within(-1, name, mode)
def deep_in_base(name, mode): return within(0, name, mode | os.RTLD_DEEPBIND)
def finder(location): return CFUNCTYPE(c_void_p, c_void_p, c_char_p)(location)
"""
OPENERS = ["deep", "deep_in_base", "apart"]
KINDS = ["opening", "linked", "hardened", "bare"]


def run(machine, code, **settings):
    return machine.python(PRELUDE + textwrap.dedent(code), **({"limit": "2G"} | settings))


@pytest.mark.parametrize("opener", OPENERS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", ["RTLD_LAZY", "RTLD_NOW"])
@pytest.mark.parametrize("earlier", ["", "cuda()"], ids=["driver later", "driver first"])
def test_a_library_that_cannot_see_our_exports_is_capped(machine, opener, kind, mode, earlier):
    code = f"""
        {earlier}
        library = {opener}(greedy('{kind}'), os.{mode})
        print(library.gibibytes_in_nvml(), library.fill(), library.fill_by_resolver())
    """
    result = run(machine, code)
    assert result.words == ["2", "1", "0"]
    assert "hole" not in result.err


@pytest.mark.parametrize("kind", KINDS)
def test_a_deep_bound_librarys_constructor_is_capped(machine, kind):
    assert run(machine, f"print(deep(greedy('{kind}')).filled_at_load())", FILL_AT_LOAD=1).words == ["1"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_deep_bound_library_shares_the_books_with_the_program(machine, kind):
    code = f"start(); print(allocate(GIB), deep(greedy('{kind}')).fill(), *figures(), card_count('used'))"
    assert run(machine, code, limit="4G").words == ["0", "2", "724", "4096", "3372"]


@pytest.mark.parametrize("opener", ["deep", "apart"])
def test_the_driver_itself_can_be_opened_that_way(machine, opener):
    code = f"""
        import client
        driver = {opener}('libcuda.so.1')
        client.cuda = lambda: driver
        print(start(), allocate(GIB), allocate(GIB), place_of(resolve('cuLaunchKernel', 13000))[0])
    """
    assert run(machine, code).words == ["0", "0", "2", "libcuda.so.1"]


@pytest.mark.parametrize("kind", ["linked", "parent"], ids=["its own", "its parent's"])
def test_a_deep_bound_library_finds_the_driver_in_its_default_scope(machine, kind):
    assert run(machine, f"print(deep(greedy('{kind}')).fill_by_default_scope())").words == ["1"]


def test_a_library_added_to_a_namespace_later_is_capped(machine):
    code = """
        libc.dlinfo(c_void_p(apart('libm.so.6')._handle), 1, byref(namespace := c_long()))
        print(within(namespace.value, greedy('hardened')).fill())
    """
    assert run(machine, code).words == ["1"]


def test_a_namespace_that_is_closed_and_made_again_stays_hooked(machine):
    code = f"""
        import mmap
        spacers, places = [], set()
        for _ in range(20):  # glibc has room for 15 at once.
            driver = apart('{FIXTURES}/odd/libcuda.so.1')
            places.add(finder(libc.dlvsym(None, b'dlsym', b'GPUGUARD_UNGUARDED'))(driver._handle, b'cuInit'))
            print(place_of(address(driver.cuInit))[0])
            libc.dlclose(c_void_p(driver._handle))
            spacers.append(mmap.mmap(-1, 16 * 1024))
        print(len(places) > 6)
    """
    assert run(machine, code).words == ["libgpuguard.so"] * 20 + ["True"]


def test_deep_binding_is_safe_beside_threads_and_forks(machine):
    assert machine.run([FIXTURES / "host", "deep_binding_storm"], limit="4G").words == ["200", "3"]


GLIBCS_DLSYM = {
    "dlvsym": "libc.dlvsym(None, b'dlsym', OLDEST)",
    "dlvsym in libdl": "libc.dlvsym(c_void_p(CDLL('libdl.so.2')._handle), b'dlsym', OLDEST)",
    "dlsym in libdl": "address(CDLL('libdl.so.2').dlsym)",
}


@pytest.mark.parametrize("way", GLIBCS_DLSYM)
def test_glibcs_own_dlsym_is_capped(machine, way):
    code = f"""
        function = function_at(finder({GLIBCS_DLSYM[way]})(cuda()._handle, b'cuMemAlloc_v2'))
        print(start(), allocate(GIB, function), allocate(GIB, function))
    """
    assert run(machine, code).words == ["0", "0", "2"]


def test_glibcs_own_dlopen_hides_no_deep_binding(machine):
    code = """
        glibcs = CFUNCTYPE(c_void_p, c_char_p, c_int)(address(CDLL('libdl.so.2').dlopen))
        print(CDLL('', handle=glibcs(greedy('linked').encode(), os.RTLD_NOW | os.RTLD_DEEPBIND)).fill())
    """
    assert run(machine, code).words == ["1"]


def test_dlvsym_on_a_driver_with_versions_is_capped(machine):
    code = """
        def find(version): return libc.dlvsym(c_void_p(cuda()._handle), b'cuMemAlloc_v2', version)
        function = function_at(find(b'libcuda.so.1'))
        print(start(), allocate(GIB, function), allocate(GIB, function), find(b'another'))
        print(place_of(address(function))[0])
    """
    paths = {"LD_LIBRARY_PATH": FIXTURES / "versioned", "REAL_DRIVER": SIMULATOR / "libcuda.so.1"}
    assert run(machine, code, **paths).words == ["0", "0", "2", "None", "libgpuguard.so"]


def test_rtld_next_from_a_library_that_wraps_nothing_is_capped(machine):
    assert run(machine, "print(CDLL(greedy('linked')).fill_by_next_definition())").words == ["1"]


@pytest.mark.parametrize("opener", ["deep", "apart"])
@pytest.mark.parametrize("kind", ["opening", "linked"])
def test_settings_are_still_read_at_the_first_call(machine, opener, kind):
    code = f"fill = {opener}(greedy('{kind}')).fill; os.environ['GPUGUARD_LIMIT'] = '3G'; print(fill())"
    assert run(machine, code, limit="").words == ["2"]


@pytest.mark.parametrize("opener", ["deep", "apart"])
def test_a_library_without_cuda_sees_the_same_loader_and_no_driver(machine, opener):
    code = f"""
        libc.dlerror.restype = c_char_p
        error = {opener}(greedy('opening')).loader_error
        print(libc.dlerror(), libc.dlopen(b'libnone.so', os.RTLD_NOW | os.RTLD_DEEPBIND), libc.dlerror())
        error.restype = c_char_p
        for library in b'libcublas.so.11', b'libm.so.6', b'libnone.so':  # The first is on its RUNPATH.
            print(*(error(library, name) for name in (b'cublasCreate_v2', b'cuInit', b'cos', b'dlsym')))
        maps = [line.split() for line in open('/proc/self/maps')]
        print(any('libcuda' in row[-1] for row in maps))
        print(sorted({{row[1] for row in maps if 'libc.so' in row[-1]}}))
    """
    result, bare = run(machine, code), run(machine, code, LD_PRELOAD=None)
    assert (result.out, result.err) == (bare.out, "")
    assert "\nNone b'" in result.out
    assert "\nFalse" in result.out


def test_the_drivers_symbols_are_left_alone_unless_a_library_is_linked_to_it(machine):
    code = "print(deep(greedy('opening')).fill(), *place_of(address(unguarded('cuMemAlloc_v2'))))"
    assert run(machine, code).words == ["1", "libcuda.so.1", "cuMemAlloc_v2"]


def test_the_judges_still_see_the_real_card(machine):
    code = """
        print(deep(greedy('linked')).fill())
        print(unguarded('cuMemGetInfo_v2')(byref(c_size_t()), byref(total := c_size_t())), total.value // GIB)
    """
    assert run(machine, code).words == ["1", "0", "16"]


HOLES = {
    "a second driver": ("start(); print(apart(greedy('linked')).fill())", {}, "second copy"),
    "a linked constructor": (
        "print(apart(greedy('linked')).filled_at_load())",
        {"FILL_AT_LOAD": 1},
        "constructor",
    ),
    "an opening constructor": (
        "print(apart(greedy('opening')).filled_at_load())",
        {"FILL_AT_LOAD": 1},
        "constructor",
    ),
    "a constructor without start files": (
        "cuda(), CDLL('libnvidia-ml.so.1'); print(deep(greedy('bare')).filled_at_load())",
        {"FILL_AT_LOAD": 1},
        "constructor",
    ),
    "sealed libraries": (
        "print(deep(greedy('opening')).fill())",
        {"LD_PRELOAD": f"{LIBRARY}:{FIXTURES}/libsealed.so"},
        "writable",
    ),
}


@pytest.mark.parametrize("hole", HOLES)
def test_what_cannot_be_capped_works_and_is_reported_under_a_limit(machine, hole):
    code, settings, cause = HOLES[hole]
    result = run(machine, code, log_format="json", **settings)
    assert result.words == ["15"]
    [event] = result.events("hole")
    assert cause in event["message"]
    assert not run(machine, code, limit=None, log_format="json", **settings).events("hole")


@pytest.fixture(params=["dlsym", "aloof"])
def other(request):
    return FIXTURES / f"lib{request.param}_interposer.so"


@pytest.fixture(params=["{ours}:{other}", "{other}:{ours}"])
def both(request, other):
    return request.param.format(ours=LIBRARY, other=other)


def test_python_starts_beside_another_dlsym(machine, both):
    assert machine.run([sys.executable, "-c", "import ssl; print(1)"], LD_PRELOAD=both).words == ["1"]


@pytest.mark.parametrize("kind", ["opening", "linked"])
@pytest.mark.parametrize("function", ["fill", "fill_by_resolver"])
def test_beside_another_dlsym_each_call_reaches_both_and_is_charged_once(machine, both, kind, function):
    code = (
        f"print(CDLL(greedy('{kind}')).{function}(), *figures(), CDLL(greedy('{kind}')).gibibytes_in_nvml())"
    )
    result = run(machine, code, limit="4G", LD_PRELOAD=both)
    assert result.words == ["3", "724", "4096", "4"]
    # Whichever comes first sees the call that is refused.
    assert result.err.count("interposer: cuMemAlloc") == (3 if both.startswith(str(LIBRARY)) else 4)


@pytest.mark.parametrize("kind", ["opening", "linked"])
def test_beside_another_dlsym_a_deep_bound_library_is_capped(machine, both, kind):
    assert run(machine, f"print(deep(greedy('{kind}')).fill())", LD_PRELOAD=both).words == ["1"]


def test_beside_another_dlsym_top_sees_the_real_card(machine, both):
    assert "16 GiB" in machine.run([COMMAND, "top"], limit="2G", LD_PRELOAD=both).out
