import pytest
from harness import Machine


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path)
    yield machine
    for worker in machine.workers:
        worker.kill()
