"""Turns Metal source into C++ that a host compiler takes, with what Metal would learn from it."""

import re
from dataclasses import dataclass

LAST_BUFFER = 30
# Metal refuses a kernel that mixes scalar and vector positions, so each has one type here.
POSITIONS = {
    "thread_position_in_grid": "uint3",
    "threads_per_grid": "uint3",
    "threadgroup_position_in_grid": "uint3",
    "threadgroups_per_grid": "uint3",
    "simdgroup_index_in_threadgroup": "uint",
    "thread_index_in_simdgroup": "uint",
}

_KERNEL = re.compile(r"^kernel void (\w+)\((.*?)\) \{", re.MULTILINE | re.DOTALL)
_BUFFER_LIST = re.compile(r"^#define (\w+_BUFFERS) ((?:.*\\\n)*.*)", re.MULTILINE)
_PARAMETER = re.compile(r"\s*(.+?)\s*(\w+)\s+\[\[(\w+)(?:\((\d+)\))?\]\]\s*", re.DOTALL)
_THREADGROUP_VARIABLE = re.compile(r"^( *)threadgroup (\w+ (\w+)(?:\[.*\])?;)", re.MULTILINE)


class ShaderError(Exception):
    """Source that Metal would refuse."""


@dataclass(frozen=True)
class Parameter:
    type: str
    name: str
    attribute: str
    index: int | None


def kernels(source):
    """Returns the parameters of each kernel, by its name."""
    found = {}
    for name, text in _KERNEL.findall(source):
        for macro, listed in reversed(_BUFFER_LIST.findall(source)):
            text = text.replace(macro, listed.replace("\\\n", " "))
        parameters = found[name] = [_parameter(name, part) for part in text.split(",")]
        slots = [parameter.index for parameter in parameters if parameter.attribute == "buffer"]
        if len(set(slots)) != len(slots):
            raise ShaderError(f"{name} uses a buffer index twice")
    return found


def _parameter(kernel, text):
    match = _PARAMETER.fullmatch(text)
    if not match:
        raise ShaderError(f"{kernel}: '{text.strip()}' needs an attribute")
    parameter = Parameter(*match.groups()[:3], match[4] and int(match[4]))
    if parameter.attribute != "buffer":
        if POSITIONS.get(parameter.attribute) != parameter.type:
            raise ShaderError(f"{kernel}: {parameter.type} cannot be a {parameter.attribute}")
    elif parameter.index > LAST_BUFFER:
        raise ShaderError(f"{kernel}: buffer index {parameter.index} is above {LAST_BUFFER}")
    elif not re.fullmatch(r"device .*\*|constant .*&", parameter.type):
        raise ShaderError(f"{kernel}: {parameter.name} must be `device T*` or `constant T&`")
    return parameter


def to_cxx(source):
    """Returns C++ that exports `shader_functions`, as run/shader_abi.h describes."""
    # Torch decodes the source as ASCII, and hands Metal nothing if that fails.
    if not source.isascii():
        raise ShaderError("the source is not ASCII")
    declare = r"\1static \2 shader_abi::runtime->declare_threadgroup(&\3, sizeof \3);"
    lines = [_THREADGROUP_VARIABLE.sub(declare, source), "namespace shader_abi {"]
    functions = []
    for name, parameters in kernels(source).items():
        described, passed = [], []
        for parameter in parameters:
            if parameter.attribute == "buffer":
                binder = f"Binder<{parameter.type}>"
                described.append(f'{binder}::describe("{parameter.name}", {parameter.index}), ')
                passed.append(f"{binder}::bind(buffers[{parameter.index}])")
            else:
                passed.append(f"attribute(place.{parameter.attribute})")
        lines += [
            f"static const Parameter {name}_parameters[] = {{{''.join(described)}{{}}}};",
            f"static void run_{name}(void* const* buffers, const Place& place) {{",
            f"  ::{name}({', '.join(passed)});",
            "}",
        ]
        functions.append(f'{{"{name}", {name}_parameters, run_{name}}}, ')
    lines += [
        'extern "C" const Function* shader_functions(const Runtime* given) {',
        f"  static const Function functions[] = {{{''.join(functions)}{{}}}};",
        "  runtime = given;",
        "  return functions;",
        "}",
        "}",
    ]
    return "\n".join(lines) + "\n"
