"""Operators that come as LLVM IR. Each gets a loop over its lanes, which LLVM optimises and then inlines."""

import llvmlite.binding as llvm

from einkern.codegen.cpu.assembler import machine_for, parse
from einkern.codegen.cpu.function import Externals, Function
from einkern.codegen.cpu.values import Value, constant, element_of, identifier, type_of
from einkern.ir.operators import External
from einkern.ir.target import Target


def call(f: Function, op: External, args: list[Value]) -> Value:
    """Notes in `f.externals` what `link` must define."""
    element, lanes = element_of(op.dtype), args[0].lanes
    name = f"{identifier(op.name)}.{op.digest}.x{lanes}"
    f.externals[name] = op, [arg._replace(name=f"%in{position}") for position, arg in enumerate(args)]
    return f.call(name, args, element, lanes)


def link(source: str, externals: Externals, target: Target) -> str:
    """The module `source`, with each call of one of `externals` replaced by its code."""
    context, machine = llvm.create_context(), machine_for(target)
    heads = {name: _head(name, op, parameters) for name, (op, parameters) in externals.items()}
    module = parse("\n".join([source, *(f"declare {head}" for head in heads.values())]), context)
    module.data_layout = str(machine.target_data)
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = False  # a tile already repeats the call
    for name, (op, parameters) in externals.items():
        loop = _loop(op, parameters, target)
        part = parse(f"{op.source}\ndefine {heads[name]} alwaysinline {{\n{loop}\n}}", context)
        part.triple, part.data_layout = module.triple, module.data_layout
        part.get_function(External.ENTRY).linkage = "internal"
        builder = llvm.create_pass_builder(machine, tuning)
        builder.getModulePassManager().run(part, builder)
        module.link_in(part)
        module.get_function(name).linkage = "internal"
    inliner = llvm.create_new_module_pass_manager()
    inliner.add_always_inliner_pass()
    inliner.run(module, llvm.create_pass_builder(machine, tuning))
    return str(module)


def _head(name: str, op: External, parameters: list[Value]) -> str:
    return f"{type_of(element_of(op.dtype), parameters[0].lanes)} @{name}({', '.join(map(str, parameters))})"


def _loop(op: External, parameters: list[Value], target: Target) -> str:
    """The lanes pass through memory, where LLVM's vectoriser looks for them. Bools are bytes there."""
    f, lanes, element = Function(target), parameters[0].lanes, element_of(op.dtype)
    stored = ["i8" if each == "i1" else each for each in (element, *(parameter.element for parameter in parameters))]
    results, *places = (f.let(f"alloca {type_of(each, lanes)}", "ptr") for each in stored)
    for parameter, place, each in zip(parameters, places, stored[1:], strict=True):
        f.do(f"store {f.convert('zext', parameter, each)}, {place}")
    with f.loop("lane", constant(0, "i64"), constant(lanes, "i64"), {}, may_be_empty=False) as lane:
        args = [
            f.convert("trunc", f.let(f"load {each}, {f.advance(place, each, lane)}", each), parameter.element)
            for parameter, place, each in zip(parameters, places, stored[1:], strict=True)
        ]
        result = f.let(f"call {element} @{External.ENTRY}({', '.join(map(str, args))}) alwaysinline", element)
        f.do(f"store {f.convert('zext', result, stored[0])}, {f.advance(results, stored[0], lane)}")
    f.do(f"ret {f.convert('trunc', f.let(f'load {type_of(stored[0], lanes)}, {results}', stored[0], lanes), element)}")
    return "\n".join(["entry:", *f.region.lines])
