"""CPU seconds from the first call of a long program to its result, at one size and at four times that."""

import gc
import time
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import timing

import einkern as ek

Program = tuple[Callable[..., Any], Any, Any]  # a function and its two arguments


def ones(*shape: int) -> np.ndarray:
    return np.ones(shape, np.float32)


def dense(size: int) -> Program:
    def layer(x: Any, weight: Any) -> Any:
        return x + ek.nn.relu(ek.nn.layer_norm(x, (64,)) @ weight)

    return lambda weights, x: reduce(layer, weights, x), [ones(64, 64)] * size, ones(32, 64)


def convolutional(size: int) -> Program:
    def layer(x: Any, weight: Any) -> Any:
        return x + ek.nn.relu(ek.nn.conv2d(x, weight, padding=1))

    return lambda weights, x: reduce(layer, weights, x), [ones(16, 16, 3, 3)] * size, ones(2, 16, 16, 16)


def gradient_of(network: Callable[[int], Program]) -> Callable[[int], Program]:
    def program(size: int) -> Program:
        function, weights, x = network(size)
        return lambda weights, x: ek.grad(lambda weights: function(weights, x).sum())(weights), weights, x

    return program


def elementwise(size: int) -> Program:
    return lambda x, y: reduce(lambda z, step: z * y if step % 2 else z + x, range(size), x), ones(100), ones(100)


def gathers(size: int) -> Program:
    def chain(table: Any, x: Any) -> Any:
        i = ek.index("i", len(table))
        return ek.tensor(i, x[reduce(lambda place, _: table[place], range(size), i)])

    return chain, np.zeros(100, np.int64), ones(100)


def concatenation(size: int) -> Program:
    return lambda parts, x: ek.concatenate([*parts, x]), [ones(3, 8)] * size, ones(3, 8)


PROGRAMS = {
    "Residual layers of `layer_norm`, a product and `relu`": (dense, 50),
    "The gradient of those": (gradient_of(dense), 50),
    "Residual layers of `conv2d` and `relu`": (convolutional, 50),
    "The gradient of these": (gradient_of(convolutional), 50),
    "A chain of elementwise steps": (elementwise, 2500),
    "A chain of gathers": (gathers, 100),
    "`concatenate` of many arrays": (concatenation, 250),
}


def seconds(program: Program) -> float:
    function, *arguments = program
    gc.collect()
    with timing.cold_cache():
        start = time.process_time()
        ek.op(function)(*arguments)
        return time.process_time() - start


if __name__ == "__main__":
    seconds(elementwise(1))  # imports the compiler
    for name, (program, size) in PROGRAMS.items():
        print(f"| {name} |", *(f"{n:,} | {seconds(program(n)):.1f} |" for n in (size, 4 * size)), flush=True)
