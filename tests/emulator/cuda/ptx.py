"""Translates PTX into C++ for the emulated block, one statement for each instruction.

It knows the instructions that nvcc emits for our kernels, with the meaning that PTX gives them.
Any other, or any other modifier or type, is an error.
"""

import re
from dataclasses import dataclass

TYPES = {
    **{f"{kind}{bits}": f"uint{bits}_t" for kind in "bu" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": f"int{bits}_t" for bits in (8, 16, 32, 64)},
    "f16": "uint16_t",
    "f32": "float",
    "pred": "bool",
}
INTEGER, BITS = "[su](16|32|64)", "b(16|32|64)"
NUMBER, ANY = f"{INTEGER}|f32", f"{INTEGER}|{BITS}|f32|pred"
ORDERS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

# An opcode without its type, the types that it takes, and its value. Sources have that type, but
# for {count} (u32) and {choice} (a predicate).
EXPRESSIONS = [
    ("mov", ANY, "{0}"),
    ("cvta.to.global", "u64", "{0}"),
    ("add", NUMBER, "{0} + {1}"),
    ("sub", NUMBER, "{0} - {1}"),
    ("neg", NUMBER, "-{0}"),
    ("mul", "f32", "{0} * {1}"),
    ("mul.rn", "f32", "{0} * {1}"),
    ("mul.lo", INTEGER, "{0} * {1}"),
    ("mad.lo", INTEGER, "{0} * {1} + {2}"),
    ("mul.wide", "s(16|32)", "int64_t({0}) * {1}"),
    ("mul.wide", "u(16|32)", "uint64_t({0}) * {1}"),
    ("mul.hi", "u32", "uint64_t({0}) * {1} >> 32"),
    ("mul.hi", "u64", "__uint128_t({0}) * {1} >> 64"),
    ("fma.rn", "f32", "__builtin_fmaf({0}, {1}, {2})"),
    ("div.rn", "f32", "{0} / {1}"),
    ("div", INTEGER, "{1} ? {0} / {1} : -1"),
    ("rem", INTEGER, "{1} ? {0} % {1} : -1"),
    ("abs", "f32", "__builtin_fabsf({0})"),
    ("max", "f32", "maximum({0}, {1})"),
    ("max", INTEGER, "{0} < {1} ? {1} : {0}"),
    ("min", INTEGER, "{0} < {1} ? {0} : {1}"),
    ("ex2.approx.ftz", "f32", "fast_exp2({0})"),
    ("lg2.approx.ftz", "f32", "fast_log2({0})"),
    ("rcp.approx.ftz", "f32", "fast_reciprocal({0})"),
    ("and", f"{BITS}|pred", "{0} & {1}"),
    ("or", f"{BITS}|pred", "{0} | {1}"),
    ("xor", f"{BITS}|pred", "{0} ^ {1}"),
    ("not", BITS, "~{0}"),
    ("not", "pred", "!{0}"),
    ("shl", BITS, "{count} < {bits} ? {0} << {count} : 0"),
    ("shr", "[bu](16|32|64)", "{count} < {bits} ? {0} >> {count} : 0"),
    ("shr", "s(16|32|64)", "{0} >> ({count} < {bits} ? {count} : {bits} - 1)"),
    ("bfi", "b(32|64)", "insert_bits({0}, {1}, {2}, {3})"),
    ("prmt", "b32", "permute_bytes({0}, {1}, {2})"),
    ("selp", ANY, "{choice} ? {0} : {1}"),
    *((f"setp.{name}", f"{INTEGER}|{BITS}", f"{{0}} {op} {{1}}") for name, op in ORDERS.items()),
    *((f"setp.{name}", "f32", f"{{0}} {ORDERS[name]} {{1}}") for name in ORDERS.keys() - {"ne"}),
    ("setp.neu", "f32", "{0} != {1}"),
    ("setp.nan", "f32", "{0} != {0} || {1} != {1}"),
]

# A conversion's opcode without its source type, that type, the result's type, and its value.
CONVERSIONS = [
    *((f"cvt.{to}", f"{INTEGER}|[su]8", to, "{0}") for to in TYPES if re.fullmatch(INTEGER, to)),
    ("cvt.rn.f32", "[su]32", "f32", "{0}"),
    ("cvt.f32", "f16", "f32", "half_to_float({0})"),
    ("cvt.rn.f16", "f32", "f16", "float_to_half({0})"),
    # The first source becomes the high half.
    ("cvt.rn.f16x2", "f32", "b32", "pack_halves({1}, {0})"),
    ("cvt.rn.bf16x2", "f32", "b32", "pack_bfloats({1}, {0})"),
]

_ENTRY = re.compile(
    r"\.entry (\w+)\(\s*\.param [^\n]*? (\w+)\[\d+\]\s*\)[^{]*\{(.*?)\n\}", re.DOTALL
)
_STATEMENT = re.compile(r"(?:@(!?)(%\w+)\s+)?(\S+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|[^,\s][^,]*")
_MEMORY = re.compile(r"(ld|st)\.(global|shared|param)(?:\.v([24]))?\.([busf]\d+)")
_MMA = re.compile(r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(b?f16)\.\1\.f32")
_SPECIAL = {"%tid.x": "thread_index()", "%ctaid.x": "block_x()", "%ctaid.y": "block_y()"}


class PtxError(Exception):
    """PTX that the translator does not know."""


@dataclass(frozen=True)
class Entry:
    name: str
    statements: tuple[str, ...]  # with ARGUMENT for its parameter, and SHARED for that memory


def entries(ptx):
    text = re.sub(r"//.*", "", ptx)
    for shared in re.findall(r"\.extern \.shared .* (\w+)\[\];", text):
        text = text.replace(shared, "SHARED")
    found = []
    for name, parameter, body in _ENTRY.findall(text):
        body = re.sub(r"^(\$\w+:)", r"\1;", body.replace(parameter, "ARGUMENT"), flags=re.MULTILINE)
        statements = (" ".join(statement.split()) for statement in body.split(";"))
        found.append(Entry(name, tuple(filter(None, statements))))
    if len(found) != text.count(".entry ") or ".func " in text:
        raise PtxError("a function is not a kernel with one struct for its argument")
    return found


def _label(name):
    return re.sub(r"\$L__BB\d+", "L", name)


class _Translator:
    def __init__(self):
        self.registers = {}  # the type of each prefix
        self.line = 0

    def _type_of(self, register):
        kind = self.registers.get(register.rstrip("0123456789"))
        if kind is None:
            raise PtxError(f"unknown operand {register}")
        return kind

    def read(self, operand, kind):
        to = TYPES[kind]
        if re.fullmatch(r"0f[0-9A-F]{8}", operand):
            return f"__builtin_bit_cast({to}, 0x{operand[2:]}u)"
        if kind != "f32" and re.fullmatch(r"-?(0x[0-9A-Fa-f]+|\d+)U?", operand):
            return f"{to}({operand.removesuffix('U')}ull)"
        if known := {"ARGUMENT": "uint64_t(argument)", "SHARED": "0", **_SPECIAL}.get(operand):
            return f"{to}({known})"
        if (self._type_of(operand) == "f32") != (kind == "f32"):
            return f"__builtin_bit_cast({to}, {operand[1:]})"
        return f"{to}({operand[1:]})"

    def write(self, register, value, kind):
        held, value = self._type_of(register), f"{TYPES[kind]}({value})"
        if (held == "f32") != (kind == "f32"):
            value = f"__builtin_bit_cast({TYPES[held]}, {value})"
        return f"{register[1:]} = {value};"

    def address(self, operand, kind):
        base, _, offset = operand.strip("[]").partition("+")
        return f"{TYPES[kind]}({self.read(base, kind)} + {offset or 0})"

    def reads(self, vector, kind):
        return ", ".join(self.read(operand, kind) for operand in _parts(vector))

    def writes(self, vector, array, kind):
        return " ".join(
            self.write(to, f"{array}[{i}]", kind) for i, to in enumerate(_parts(vector))
        )

    def memory(self, match, operands):
        action, space, count, kind = match.groups()
        data, place = operands if action == "ld" else reversed(operands)
        if len(_parts(data)) != int(count or 1):
            raise PtxError("the vector has another length")
        size = f"{len(_parts(data))} * sizeof({TYPES[kind]})"
        at = (
            self.address(place, "s32")
            if space == "shared"
            else f"(void*){self.address(place, 'u64')}"
        )
        if space != "param":
            at = f"{'read' if action == 'ld' else 'write'}_{space}({at}, {size}, {self.line})"
        if action == "ld":
            return f"auto* at = (const {TYPES[kind]}*){at}; {self.writes(data, 'at', kind)}"
        stores = (f"at[{i}] = {self.read(value, kind)};" for i, value in enumerate(_parts(data)))
        return f"auto* at = ({TYPES[kind]}*){at}; {' '.join(stores)}"

    def collective(self, opcode, operands):
        """What the lanes of a warp, or the threads of a block, do together. None for the rest."""
        line = self.line
        if match := _MMA.fullmatch(opcode):
            d, a, b, c = operands
            factors = f"{{{self.reads(a, 'b32')}}}, {{{self.reads(b, 'b32')}}}"
            return (
                f"float c[] = {{{self.reads(c, 'f32')}}}; "
                f"multiply_fragments({int(match[1] == 'bf16')}, c, {factors}, {line}); "
            ) + self.writes(d, "c", "f32")
        if opcode == "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16":
            row = self.address(operands[1], "s32")
            loaded = f"const Chunk pairs = load_transposed_at({row}, {line});"
            return f"{loaded} {self.writes(operands[0], 'pairs.word', 'b32')}"
        if match := re.fullmatch(r"shfl\.sync\.(bfly|idx)\.b32", opcode):
            to, _, in_range = operands[0].partition("|")
            value, lane, clamp, members = (self.read(operand, "b32") for operand in operands[1:])
            source = f"position.lane ^ {lane}" if match[1] == "bfly" else lane
            code = f"require({clamp} == 31 && {members} == ~0u, {line}); "
            code += self.write(to, f"shuffle({value}, ({source}) & 31, {line})", "b32")
            return code + (self.write(in_range, "true", "pred") if in_range else "")
        if opcode == "vote.sync.any.pred":
            votes = f"any_in_wave({self.read(operands[1], 'pred')}, {line})"
            code = f"require({self.read(operands[2], 'b32')} == ~0u, {line}); "
            return code + self.write(operands[0], votes, "pred")
        if opcode == "cp.async.cg.shared.global.L2::128B" and operands[2] == "16":
            to, source = self.address(operands[0], "s32"), self.address(operands[1], "u64")
            size = self.read(operands[3], "u32")
            code = f"require({size} == 0 || {size} == 16, {line}); "
            return f"{code}start_copy({to}, (void*){source}, {size}, {line});"
        if opcode == "cp.async.wait_group":
            return f"await_copies({int(operands[0])}, {line});"
        return {
            ("cp.async.commit_group",): "end_copy_group();",
            ("bar.sync", "0"): f"sync_threads({line});",
            ("bar.warp.sync", "-1"): f"sync_lanes({line});",
        }.get((opcode, *operands))

    def arithmetic(self, opcode, operands):
        if opcode == "cvt.rn.f16x2.e4m3x2":
            value = f"convert_e4m3_pair({self.read(operands[1], 'b16')})"
            return self.write(operands[0], value, "b32")
        name, _, kind = opcode.rpartition(".")
        if opcode in ("mov.b32", "mov.b64") and "{" in "".join(operands):
            return self.regroup(*operands, kind)
        known = [(types, result, value) for op, types, result, value in CONVERSIONS if op == name]
        for op, types, value in EXPRESSIONS:
            if op == name:
                wide = kind[0] + str(2 * int(kind[1:])) if name == "mul.wide" else kind
                known.append((types, "pred" if name.startswith("setp") else wide, value))
        for types, result, value in known:
            if re.fullmatch(types, kind):
                to, *sources = operands
                named = {"bits": kind[1:]}
                if "{count}" in value:
                    named["count"] = self.read(sources.pop(), "u32")
                if "{choice}" in value:
                    named["choice"] = self.read(sources.pop(), "pred")
                if len(sources) != len(set(re.findall(r"\{\d\}", value))):
                    raise PtxError("it has another number of operands")
                typed = (self.read(source, kind) for source in sources)
                return self.write(to, value.format(*typed, **named), result)
        return None

    def regroup(self, to, source, kind):
        """Joins registers into a wider one, low part first, or parts one."""
        parts = _parts(to if "{" in to else source)
        bits = int(kind[1:]) // len(parts)
        if "{" in to:
            whole = self.read(source, kind)
            return " ".join(
                self.write(p, f"{whole} >> {i * bits}", f"b{bits}") for i, p in enumerate(parts)
            )
        shifted = (
            f"uint64_t({self.read(p, f'b{bits}')}) << {i * bits}" for i, p in enumerate(parts)
        )
        return self.write(to, " | ".join(shifted), kind)

    def statement(self, text):
        if match := re.fullmatch(r"\.reg \.(\w+) (%[a-z]+)<(\d+)>", text):
            self.registers[match[2]] = match[1]
            names = (f"{match[2][1:]}{i}" for i in range(int(match[3])))
            return f"{TYPES[match[1]]} {', '.join(names)};"
        if text.startswith(".pragma "):
            return ""
        if text.endswith(":"):
            return f"{_label(text)};"
        negated, guard, opcode, rest = _STATEMENT.fullmatch(text).groups()
        operands = [operand.strip() for operand in _OPERAND.findall(rest)]
        if opcode in ("bra", "bra.uni"):
            code = f"goto {_label(rest)};"
        elif opcode == "ret":
            code = "return;"
        elif match := _MEMORY.fullmatch(opcode):
            code = self.memory(match, operands)
        else:
            code = self.collective(opcode, operands) or self.arithmetic(opcode, operands)
        if code is None:
            raise PtxError("unknown instruction")
        return (
            f"if ({negated}{self.read(guard, 'pred')}) {{ {code} }}" if guard else f"{{ {code} }}"
        )


def _parts(vector):
    return [part.strip() for part in vector.strip("{}").split(",")]


def to_cxx(entry, function):
    """Returns C++ that defines `function`. The emulator's line numbers count the statements."""
    translator, lines = _Translator(), [f'extern "C" void {function}(const void* argument) {{']
    for translator.line, text in enumerate(entry.statements, 1):
        try:
            lines.append(translator.statement(text))
        except PtxError as error:
            raise PtxError(f"{error}: `{text}` in {entry.name}") from None
    return "\n".join([*lines, "}", ""])
