"""The corners of tests/test_answers.py, on the GPU."""

import gpu_checks
import pytest
from test_answers import *  # noqa: F403


@pytest.fixture
def call(gpu):
    return gpu_checks.run
