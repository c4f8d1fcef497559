import json
import os
import re
import socket
import subprocess

import pytest
from harness import FIXTURES, GIB, MIB, script

CALLS = {
    "cuInit": "cuda().cuInit(0)",
    "cuDeviceGet": "cuda().cuDeviceGet(byref(c_void_p()), 0)",
    "cuCtxCreate": "cuda().cuCtxCreate(byref(c_void_p()), 0, 0)",
    "cuCtxCreate_v2": "cuda().cuCtxCreate_v2(byref(c_void_p()), 0, 0)",
    "cuCtxCreate_v3": "cuda().cuCtxCreate_v3(byref(c_void_p()), None, 0, 0, 0)",
    "cuCtxCreate_v4": "cuda().cuCtxCreate_v4(byref(c_void_p()), None, 0, 0)",
    "cuGLCtxCreate_v2": "cuda().cuGLCtxCreate_v2(byref(c_void_p()), 0, 0)",
    "cuDevicePrimaryCtxRetain": "cuda().cuDevicePrimaryCtxRetain(byref(c_void_p()), 0)",
}


@pytest.mark.parametrize("limit", [None, "1G"])
@pytest.mark.parametrize("symbol", CALLS)
def test_a_failed_start_is_logged_and_its_code_unchanged(machine, symbol, limit):
    base = symbol.split("_")[0]
    code = f"{'' if base == 'cuInit' else 'cuda().cuInit(0); '}print({CALLS[symbol]})"
    result = machine.python(code, GPUSIM_FAIL=f"{base}=999", log_format="json", limit=limit)
    [event] = result.events("failed")
    assert result.words == ["999"]
    assert (event["call"], event["symbol"], event["code"]) == (base, symbol, 999)
    assert (event["error"], event["level"]) == ("CUDA_ERROR_UNKNOWN", "error")
    assert {"time", "pid", "message", "args"} <= event.keys()
    assert any("_ctypes" in frame for frame in event["stack"])
    assert not any("libgpuguard" in frame for frame in event["stack"])


def test_the_text_form_names_the_call_its_arguments_and_the_caller(machine):
    result = machine.run([FIXTURES / "host", "chained_init"])
    assert re.match(r"gpuguard\[\d+\]: cuInit\(flags=7\) failed: 1 CUDA_ERROR_INVALID_VALUE\n", result.err)
    assert "  from:   host (chained_init)\n" in result.err


def test_a_driver_failure_inside_cudnn_shows_beside_cudnns_own(machine):
    code = "start(); allocate(15 * GIB + 600 * MIB); print(create_handle('libcudnn.so.9'))"
    result = machine.python(code, log_format="json")
    assert result.words == ["4000"]
    assert [(event["call"], event["error"]) for event in result.events("failed")] == [
        ("cuMemAlloc", "CUDA_ERROR_OUT_OF_MEMORY"),
        ("cudnnCreate", "CUDNN_STATUS_INTERNAL_ERROR"),
    ]


def test_a_start_that_one_of_our_own_calls_fails_is_logged(machine):
    result = machine.python(
        "print(start())", limit="1G", log_format="json", GPUSIM_FAIL="cuDeviceTotalMem=999"
    )
    assert result.words == ["999"]
    assert [event["call"] for event in result.events("failed")] == ["cuDevicePrimaryCtxRetain"]


def test_a_stream_that_cudnn_could_not_make_is_not_hidden_by_its_clean_up(machine):
    code = "start(); allocate(15 * GIB); create_handle('libcudnn.so.9')"
    result = machine.python(code, log_format="json", GPUSIM_FAIL="cuStreamCreate=2")
    assert [event["call"] for event in result.events("failed")] == ["cuStreamCreate", "cudnnCreate"]
    assert [event["cause"] for event in result.events("diagnosis")] == ["own-preallocation"]


@pytest.mark.parametrize("limit", [None, "25%"])
def test_a_healthy_run_prints_nothing(machine, limit):
    result = machine.python(
        "print(start(), allocate(GIB), create_handle('libcudnn.so.9'), free())", limit=limit
    )
    assert (result.words, result.err) == (["0"] * 4, "")


def test_with_nothing_set_the_cards_own_answers_stand(machine):
    code = "start(); print(allocate(17 * GIB), allocate(GIB), *figures())"
    assert machine.python(code) == machine.python(code, LD_PRELOAD=None)


def test_a_refusal_has_its_figures(machine):
    [event] = machine.python("start(); allocate(GIB)", limit="1G", log_format="json").events("refused")
    assert [event[key] for key in ("call", "gpu", "requested", "used", "limit")] == [
        "cuMemAlloc",
        0,
        GIB,
        300 * MIB,
        GIB,
    ]
    assert event["stack"]


def test_five_thousand_refusals_make_a_few_lines(machine):
    result = machine.python("start(); print({allocate(GIB + i) for i in range(5000)})", limit="1G")
    assert result.words == ["{2}"]
    assert len(result.err.splitlines()) <= 10
    assert "4997 more times" in result.err


def test_each_event_is_one_write(machine):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        subprocess.run(
            script("start(); allocate(GIB)"), env=machine.environment(limit="1G"), stderr=theirs, check=True
        )
    writes = list(iter(lambda: ours.recv(65536), b""))
    assert [write.count(b"\n") for write in writes] == [3]


def test_a_closed_pipe_does_not_kill_the_program(machine):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([FIXTURES / "host", "chained_init"], env=machine.environment(), stderr=writer)
    assert done.returncode == 0


def test_info_adds_the_policy_and_the_peak_and_debug_every_call(machine):
    code = "start(); allocate(GIB); free()"
    info = machine.python(code, limit="25%", log_level="info").err
    assert "limit 4 GiB" in info
    assert "peaked at 1.293 GiB" in info
    debug = machine.python(code, log_level="debug", log_format="json")
    assert [event["call"] for event in debug.events("call")] == [
        "cuInit",
        "cuDevicePrimaryCtxRetain",
        "cuMemAlloc",
        "cuMemFree",
    ]
    assert machine.python("cuda().cuInit(7)", log_level="off").err == ""


def test_the_log_file_is_appended_to_whatever_the_program_does(machine):
    code = """
        open(f'log-{os.uname().nodename}-{os.getpid()}', 'w').write('earlier\\n')
        cuda().cuInit(7)
        os.chdir('/')
        os.closerange(3, 1000)
        cuda().cuInit(8)
    """
    assert machine.python(code, log_file="log-%h-%p").err == ""
    [log] = machine.folder.glob("log-*")
    assert re.fullmatch(r"earlier\n.*flags=7.*flags=8.*", log.read_text(), re.S)


def test_logging_never_touches_descriptors_that_the_program_has_reused(machine):
    code = """
        import threading
        cuda().cuInit(7)
        os.closerange(3, 1000)
        files = [os.open(f'data{i}', os.O_RDWR | os.O_CREAT) for i in range(8)]
        worker = threading.Thread(target=cuda().cuInit, args=[8])
        worker.start(), worker.join()
        print({os.fstat(file).st_size for file in files}, end=' ')
        print({os.readlink(f'/proc/self/fd/{f}')[-5:-1] for f in files})
    """
    result = machine.python(code)
    assert (result.out, result.err.count("from:")) == ("{0} {'data'}\n", 2)


def test_an_unwritable_log_file_loses_nothing(machine):
    err = machine.python("cuda().cuInit(7)", log_file="missing/log").err
    assert "cannot write GPUGUARD_LOG_FILE" in err
    assert "cuInit(flags=7) failed" in err


def test_a_bad_value_stops_cuda_and_says_why(machine):
    result = machine.python("print(start())", limit="8192")
    assert result.words == ["1"]
    assert 'GPUGUARD_LIMIT="8192" is not valid: 8192 has no unit; did you mean 8192M?' in result.err


def test_a_bad_value_leaves_nothing_to_a_program_that_gets_past_cuinit(machine):
    code = """
        context = c_void_p()
        unguarded('cuInit')(0)
        cuda().cuDevicePrimaryCtxRetain(byref(context), 0), cuda().cuCtxSetCurrent(context)
        print(allocate(1))
    """
    assert machine.python(code, limit="8X").words == ["2"]


def test_mistakes_that_leave_no_limit_get_a_warning(machine):
    assert "did you mean GPUGUARD_LIMIT?" in machine.python("start()", limt="8G").err
    assert "names card 1, which this process cannot see" in machine.python("start()", limit="1=8G").err


def test_users_text_stays_text(machine):
    value = "8\ngpuguard[1]: forged \x1b[2J\udcff"
    text = machine.python("start()", limit=value).err
    assert "\x1b" not in text
    assert "\ngpuguard[1]" not in text
    lines = machine.python("start()", limit=value, log_format="json").err.splitlines()
    assert "forged" in json.loads(lines[0])["message"]
