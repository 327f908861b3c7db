import functools

import pytest

import einkern as ek


@functools.cache
def op_of(function):
    return ek.op(function)


@pytest.fixture(params=["reference", "compiled"])
def run(request, verified_traces):
    """As elsewhere, but the calls of one function share an op."""
    if request.param == "reference":
        return lambda function, *args, **kwargs: op_of(function).reference(*args, **kwargs)
    return lambda function, *args, **kwargs: op_of(function)(*args, **kwargs)
