"""What a program does to itself must not make gpuguard hang or crash it."""

import json

import pytest
from harness import FIXTURES

HAZARDS = FIXTURES / "hazards"


@pytest.mark.parametrize(
    "settings", [{"trace": "trace"}, {"log_level": "info", "log_format": "json"}], ids=["trace", "log"]
)
def test_a_signal_handler_may_call_exit_in_the_middle_of_a_hook(machine, settings):
    for _ in range(40):
        machine.run(
            ["timeout", "--signal=KILL", "20", HAZARDS, "exit_from_a_handler"], limit="1G", **settings
        )
    if "trace" in settings:
        events = [json.loads(line)["event"] for line in (machine.folder / "trace").read_text().splitlines()]
        assert events.count("exit") == 40


@pytest.mark.parametrize("settings", [{}, {"trace": "trace", "log_level": "debug"}], ids=["plain", "traced"])
def test_a_refusal_fits_the_smallest_stack_and_still_shows_its_caller(machine, settings):
    result = machine.run([HAZARDS, "small_stack"], limit="1G", **settings)
    assert result.words == ["2"]
    assert "hazards (start_and_ask_too_much)" in result.err


def test_so_does_a_diagnosis(machine):
    result = machine.run([HAZARDS, "small_stack"], CUDA_VISIBLE_DEVICES="")
    assert result.words == ["100"]
    assert "cause:" in result.err


def test_mains_own_list_of_variables_outlasts_a_setenv(machine):
    assert "GPUGUARD_LIMIT=1G" in machine.run([HAZARDS, "read_after_setenv"], limit="1G").words


@pytest.mark.parametrize("settings", [{}, {"trace": "trace"}], ids=["log", "trace"])
def test_a_constructor_may_make_a_context_while_another_threads_graph_is_refused(machine, settings):
    code = f"""
        import faulthandler, threading, time
        faulthandler.dump_traceback_later(30, exit=True)
        start()
        stream, graph, instance, block = c_void_p(), c_void_p(), c_void_p(), c_uint64()
        cuda().cuStreamCreate(byref(stream), 0)
        cuda().cuStreamBeginCapture_v2(stream, 2)
        cuda().cuMemAllocAsync(byref(block), c_size_t(GIB), stream)
        cuda().cuStreamEndCapture(stream, byref(graph))
        cuda().cuGraphInstantiateWithFlags(byref(instance), graph, c_uint64(0))
        allocate(GIB)
        launch, create, codes = cuda().cuGraphLaunch, cuda().cuCtxCreate_v2, []
        launcher = threading.Thread(target=lambda: codes.append(start() or launch(instance, stream)))

        @CFUNCTYPE(None)
        def in_constructor():
            launcher.start()
            time.sleep(0.5)  # for the refusal to get as far as it can
            codes.append(create(byref(c_void_p()), 0, 0))

        os.environ['CALLBACK'] = str(address(in_constructor))
        CDLL('{FIXTURES}/libcalls_back.so')
        launcher.join()
        print(*sorted(codes))
    """
    assert machine.python(code, limit="2G", **settings).words == ["0", "2"]
