"""Writes random ops that have a range, an indexed write, a sort or a while loop among their steps."""

import dataclasses
import random
import re

from fuzz.draft import volume
from fuzz.nested_steps import NestedSteps
from fuzz.order_steps import OrderSteps

FEATURES = re.compile(r"stop=|\.at\[|sort|top_k|take_along_axis|nonzero|while_loop")


class IrregularWriter(NestedSteps, OrderSteps):
    def irregular_steps(self):
        steps = [self.ranged] * 8 + [self.attention] * 3 + [self.padded_range] * 2 + [self.writes] * 7
        steps += [self.experts] * 2 + [self.embedding] * 2 + [self.sorting] * 4 + [self.lanes] * 2
        steps += [self.searching, self.taking, self.compacting] + [self.running_totals, self.sparse_product] * 2
        nested = [self.scanning, self.looping, self.mapping] * 3 + [self.sloping] * 2
        return steps + nested * (self.depth < 2) + [self.looping] * 6 * (self.depth == 1)

    def inner_step(self):
        self.pick(self.irregular_steps())()
        if self.chance(0.2):
            self.pick([self.elementwise, self.rows])()
        return self.tensors[-1]

    def regular_step(self):
        """Those of other programs take a tensor for no larger than the budget made it, and for having few axes."""
        if all(volume(tensor.shape) <= 4 * self.budget and len(tensor.shape) <= 5 for tensor in self.tensors):
            self.pick(self.steps())()

    def program(self):
        self.declare_length()
        if self.chance(0.25):
            self.indexed()
        self.pick(self.irregular_steps())()
        for _ in range(self.choose(3)):
            self.pick([self.regular_step, self.pick(self.irregular_steps())])()
        while not any(map(FEATURES.search, self.lines)):
            self.pick(self.irregular_steps())()
        made = [tensor.name for tensor in self.tensors if tensor.name.startswith("t")]
        results = [name for name in made[:-1] if name in self.returned or self.chance(0.3)]
        results = [made[-1], *results, *(name for name in self.finals if self.chance(0.8))]
        self.gradient_chance = float(self.differentiates)
        program = self.assemble(results)
        updates = {results.index(name): array for name, array in self.updates.items() if name in results}
        updates = {} if "return [*pullback" in program.source else updates
        return dataclasses.replace(program, setup=tuple(self.setup), spoilt=self.spoilt, updates=updates)


def irregular_program(seed, dynamic=False):
    return IrregularWriter(random.Random(seed).randrange, dynamic).program()
