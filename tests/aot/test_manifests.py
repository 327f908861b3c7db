import tomllib

import numpy as np
import pytest
import torch

from einkern import aot
from einkern.entries import literals
from einkern.entries.entry import toml
from einkern.entries.notation import parse_tree
from einkern.jit.parameters import constant_key

SCALE = '[[op]]\nname = "flow:scale"\nargs = ["float32[2,3]"]\n'


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        *((name + "[2,3]", "float32[2,3]") for name in ("f32", "Float32", "FP32", "torch.float32", "np.float32")),
        (" float32 [ 2 , 3, ] ", "float32[2,3]"),
        ("bf16(1_000)", "bfloat16[1000]"),
        ("u8", "uint8[]"),
        ("bool[]", "bool[]"),
        ("bool", "bool"),
        (0.5, "float"),
        ("none", "None"),
        ("i64[2,3] strides (1, 2)", "int64[2,3] strides (1,2)"),
        ("i64[2,3] strides (3,1)", "int64[2,3]"),
        ("i64[2,3] strides (10,1)", "int64[2,3] strides (any,1)"),
        ("i64[2,3] strides (any,any)", "int64[2,3] strides (any,any)"),
    ],
)
def test_spellings(text, meaning):
    assert parse_tree([text], lambda argument: repr(argument.layout)) == [None if meaning == "None" else meaning]


def test_a_manifest_as_people_save_it(project):
    project.build(SCALE)
    saved = "# größe\n" + SCALE.replace("float32[2,3]", "F32[ 2, 3 ]")
    for encoding in ("utf-8-sig", "utf-16"):
        project.manifest.write_bytes(saved.replace("\n", "\r\n").encode(encoding))
        built = aot.build(project.manifest, project.kernels, project.lowest)
        assert [program.compiled for program in built] == [False, False]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (SCALE.replace("name =", "name\u00a0="), r"line 2, column 5\): there is a no-break space \(U\+00A0\)"),
        (SCALE.replace('= ["', '= [\u200b"'), "line 3.*zero width space"),
        (SCALE.replace('"flow:scale"', "\u201cflow:scale\u201d"), "line 2.*left double quotation mark"),
        ('format = "1"\n' + SCALE, "`format` must be a whole number, not '1'; write it without quotes"),
        (SCALE + 'backward = "true"', "without quotes"),
        (f"```toml\n{SCALE}```", "line 1.*```toml"),
    ],
)
def test_a_manifest_as_people_type_it(project, text, cause):
    with pytest.raises(aot.ManifestError, match=cause):
        project.build(text)


def test_what_is_written_reads_back():
    value = {"a b": ['"\\\n\x7f\u00e9\U0001f600', -0.0, float("inf"), 1e-30, True, {}], "c": {"d": -1}}
    assert repr(tomllib.loads(f"v = {toml(value)}")["v"]) == repr(value)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ('name = "flow:scale"\narg = []', "(flow:scale): unknown key 'arg'; did you mean 'args'?"),
        ("args = []", "it needs a name"),
        ('name = "flow.scale"', "not of the form 'module:name'"),
        ('name = "flwo:scale"', "(flwo:scale): cannot import flwo"),
        ('name = "flow:scael"', "flow has no 'scael'; its ops are scale, product"),
        ('name = "flow:squared_output"', "is a function, not an op"),
        ('name = "flow:scale"', "missing a required argument: 'x'"),
        ('name = "flow:scale"\nargs = "f32[2]"', "`args` must be an array"),
        ('name = "flow:scale"\nargs = ["f32[2]", "f32[2]"]', "it has 2 args, and scale takes only (x)"),
        ('name = "flow:scale"\nargs = ["float[2]"]', "the dtype of 'float[2]' is not one of"),
        ('name = "flow:scale"\nargs = ["f32[-1]"]', "'-1' in 'f32[-1]' is neither a size nor"),
        ('name = "flow:scale"\nargs = ["f32[2 3]"]', "'2 3' in 'f32[2 3]' is neither a size nor"),
        ('name = "flow:scale"\nargs = ["f32[N]"]', "scale does not declare it in `dynamic=`"),
        ('name = "flow:scale"\nargs = ["f32[2] strides (1,1)"]', "needs 1 strides"),
        ('name = "flow:scale"\nargs = ["f32[2]"]\nconstants = { gian = 1 }', "`gian` is not a compile-time constant"),
        ('name = "flow:scale"\nargs = ["f32[2]"]\nliterals = { gain = "exit()" }', "must be a Python literal"),
        ('name = "flow:scale"\nargs = ["i32[2]"]\nbackward = true', "needs an argument that is an array of floats"),
        ('name = "flow:scale"\nargs = ["f32[2]"]\ngradients = [[1]]', "positions of float arrays, [0]"),
        ('name = "flow:product"\nargs = ["f32[2,3]", "f32[4,5]"]', "flow.py:"),
    ],
)
def test_a_bad_entry_gets_one_line(project, entry, cause):
    project.write(f"{SCALE}[[op]]\n{entry}")
    result = project.command("build", "kernels.toml", "--out", "kernels")
    (line,) = result.output.splitlines()
    assert result.exit_code == 1 and line.startswith("Error: kernels.toml: op 2 (") and cause in line
    assert not project.kernels.exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it lists no op"),
        (b"[op]", "double brackets"),
        (b"[[op]]\nname = flow", "line 2"),
        (b"\n# gr\xf6\xdfe", "line 2 is not UTF-8"),
        (b"format = 2", "it has format 2"),
        (b"[[ops]]", "did you mean 'op'?"),
        (b'targets = ["../x"]\n' + SCALE.encode(), "unknown target '../x'"),
        (b"op = " + b"[" * 5000, "recursion"),
        (b" " * (17 << 20), "16 MiB at most"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_line(project, content, cause):
    project.manifest.write_bytes(content)
    result = project.command("build", "kernels.toml", "--out", "kernels")
    (line,) = result.output.splitlines()
    assert result.exit_code == 1 and line.startswith("Error: kernels.toml: ") and cause in line


@pytest.mark.parametrize(
    "constant",
    [(None, -np.inf, np.nan), np.dtype("float16"), [np.float32(-0.1), np.int8(-3), np.True_], torch.Size([2, 3])],
    ids=repr,
)
def test_a_literal_comes_back_with_its_types(constant):
    assert constant_key(literals.parse(repr(constant))) == constant_key(constant)


@pytest.mark.parametrize("text", ["np.load('x')", "print(1)", "np.int8(300)", "dtype(1)", "torch.Size(x)", "(", 3])
def test_a_literal_is_never_evaluated(text):
    with pytest.raises(ValueError):
        literals.parse(text)
