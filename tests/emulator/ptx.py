"""Parsing the PTX that Triton emits for one kernel."""

import re
from dataclasses import dataclass
from pathlib import PurePath

STATEMENT = re.compile(r"(?:@(?P<negated>!?)(?P<guard>\S+)\s+)?(?P<opcode>\S+)\s*(?P<operands>.*)")
OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")


@dataclass(frozen=True)
class Instruction:
    opcode: str  # with its modifiers, as in `ld.global.v4.b32`
    operands: tuple  # a vector is a tuple of names, and an address is its base and its offset
    guard: str | None  # the predicate register, if there is one
    negated: bool
    source: str  # the Python file and line that it was compiled from
    used_bytes: int | None = None  # for a load that the compiler widened, a bit for each byte that it needs


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    parameters: dict[str, str]  # the type of each, in order
    register_types: dict[str, str]  # by a register's name without its number
    instructions: list[Instruction]
    labels: dict[str, int]  # the index of the instruction that follows each
    block_threads: int
    shared_bytes: int


def parse(ptx, shared_bytes):
    """Parse a module with one entry. Its shared memory is dynamic, so the size comes from the launch."""
    name, head, body = re.search(r"\.entry (\w+)\((.*?)\n\{(.*?)\n\}", ptx, re.DOTALL).groups()
    files = {number: PurePath(path).name for number, path in re.findall(r'\.file\s+(\d+)\s+"(.*?)"', ptx)}
    instructions = []
    labels = {}
    source = name
    used_bytes = None
    for statement in re.split(r"[;\n]", re.sub(r"//.*", "", body)):
        statement = statement.strip()
        if location := re.match(r"\.loc\s+(\d+) ([1-9]\d*)", statement):
            source = f"{files[location[1]]}:{location[2]}"
        elif pragma := re.match(r'\.pragma "used_bytes_mask (\w+)"', statement):
            used_bytes = int(pragma[1], 0)
        elif statement.endswith(":"):
            labels[statement[:-1]] = len(instructions)
        elif statement and not statement.startswith((".loc", ".reg", '.pragma "nounroll"')):
            instructions.append(_parse_instruction(statement, source, used_bytes))
            used_bytes = None
    return Kernel(
        name=name,
        parameters={parameter: kind for kind, parameter in re.findall(r"\.param \.(\w+).* (\w+)", head)},
        register_types={prefix: kind for kind, prefix in re.findall(r"\.reg \.(\w+)\s+(%[a-z]+)<", body)},
        instructions=instructions,
        labels=labels,
        block_threads=int(re.search(r"\.reqntid (\d+)", head)[1]),
        shared_bytes=shared_bytes,
    )


def _parse_instruction(statement, source, used_bytes):
    parts = STATEMENT.fullmatch(statement)
    opcode = parts["opcode"].replace("::cta", "")  # the default, as there are no clusters
    operands = tuple(map(_parse_operand, OPERAND.findall(parts["operands"])))
    return Instruction(opcode, operands, parts["guard"], bool(parts["negated"]), source, used_bytes)


def _parse_operand(text):
    if text.startswith("{"):
        return tuple(name.strip() for name in text[1:-1].split(","))
    if text.startswith("["):
        base, *offsets = text[1:-1].split("+")
        return base.strip(), sum(int(offset, 0) for offset in offsets)
    return text
