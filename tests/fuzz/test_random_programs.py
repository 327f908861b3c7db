"""Random programs: seeded and quick here. `make fuzz` runs many more."""

import os

import pytest
from fuzz.checks import check_interpreter, check_on_cpu, check_repeated
from fuzz.machines import CPUS
from fuzz.pairs import pair_program
from fuzz.writer import programs, random_program
from hypothesis import HealthCheck, given, settings

COUNTS = {"host": 10, "x86-64-v2": 8, "x86-64-v3": 4, "16-lanes": 10, "tiny": 32}
SEARCH = int(os.environ.get("EINKERN_SEARCH", "0"))
SETTINGS = settings(derandomize=not SEARCH, deadline=None, database=None, suppress_health_check=list(HealthCheck))


@pytest.mark.parametrize(
    ("machine", "seed"), [(name, 1000 * place + n) for place, name in enumerate(CPUS) for n in range(COUNTS[name])]
)
def test_compiled_code_agrees_with_the_interpreter(machine, seed, monkeypatch):
    CPUS[machine](monkeypatch)
    program = random_program(seed, dynamic=seed % 5 == 4)
    print(program)
    check_on_cpu(program)


@pytest.mark.parametrize("seed", range(6))
def test_an_attention_like_program(seed, monkeypatch):
    CPUS["tiny"](monkeypatch)
    program = pair_program(seed, dynamic=seed % 5 == 4)
    print(program)
    check_on_cpu(program)


@pytest.mark.parametrize("seed", range(12))
def test_a_program_that_repeats_itself(seed, monkeypatch):
    CPUS["tiny"](monkeypatch)
    check_repeated(random_program(seed, dynamic=seed % 4 == 3))


@settings(SETTINGS, max_examples=20 * (SEARCH or 1))
@given(programs() | programs(dynamic=True))
def test_programs_from_hypothesis(program):
    check_on_cpu(program)


@pytest.mark.parametrize("first", range(0, 60, 10))
def test_the_interpreter_agrees_with_pytorch(first):
    for seed in range(first, first + 10):
        program = random_program(seed, dynamic=seed % 5 == 4)
        print(program)
        check_interpreter(program)
