import pytest
from harness import Machine
from lab import Lab


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path)
    yield machine
    for worker in machine.workers:
        worker.kill()


@pytest.fixture
def lab(machine):
    lab = Lab(machine)
    yield lab
    lab.close()
