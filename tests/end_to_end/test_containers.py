"""Containers that share the host's IPC namespace, as under docker run --ipc=host or in one pod."""

import os

import pytest
from harness import COMMAND, GIB

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="it needs root")


@pytest.mark.parametrize(("scope", "neighbours_result"), [("container", 0), ("user", 2)])
def test_a_container_has_one_budget_and_its_neighbour_another(machine, scope, neighbours_result):
    recipe = {"limit": "4G", "scope": scope}
    take = f"start() or allocate({3 * GIB})"
    first = machine.worker(["unshare", "--mount"], **recipe)
    assert first(take) == 0
    docker_exec = ["nsenter", f"--target={first('os.getpid()')}", "--mount"]
    assert machine.worker(docker_exec, **recipe)(take) == 2
    assert machine.worker(["unshare", "--mount"], **recipe)(take) == neighbours_result


def test_a_run_in_a_container_stays_within_the_containers_limit(machine):
    run = [COMMAND, "run", "--limit=12G", "--"]
    assert machine.worker(run, limit="2G", scope="container")("start(), figures()[1]") == (0, 2048)
