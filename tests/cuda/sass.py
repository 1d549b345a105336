"""Reads a kernel's machine code with cuobjdump, and follows the paths through its loop."""

import functools
import os
import re
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

# NVIDIA's packages on PyPI put their programs here.
_FROM_PYPI = Path(sysconfig.get_path("purelib")) / "nvidia/cu13/bin"
_PATH = os.pathsep.join([os.environ.get("PATH", ""), str(_FROM_PYPI)])

_INSTRUCTION = re.compile(
    r"^\s+/\*([0-9a-f]{4,})\*/\s+(@!?\w+\s+)?([A-Z0-9_]+)\S*\s*(.*?)\s*;", re.M
)


@dataclass(frozen=True)
class Instruction:
    opcode: str  # Without modifiers: "HMMA".
    successors: tuple[int, ...]  # The indices of the instructions that may run next.


def has_tools():
    """cuobjdump leaves the disassembly to nvdisasm."""
    return all(shutil.which(name, path=_PATH) for name in ("cuobjdump", "nvdisasm"))


def _cuobjdump(*arguments):
    command = ["cuobjdump", *map(str, arguments)]
    environment = os.environ | {"PATH": _PATH}
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stdout


def disassemble(library, architecture, name_part):
    """The listing of the one kernel whose mangled name has `name_part`."""
    symbols = _cuobjdump("-symbols", "-arch", architecture, library)
    names = set(re.findall(rf"\s(_Z\w*{name_part}\w*)$", symbols, re.M))
    assert len(names) == 1, f"{library} has these kernels like {name_part}: {names}"
    return _cuobjdump("-sass", "-arch", architecture, "-fun", names.pop(), library)


def has_architecture(library, architecture):
    return f".{architecture}.cubin" in _cuobjdump("-lelf", library)


def parse(listing):
    lines = _INSTRUCTION.findall(listing)
    index_of = {int(address, 16): i for i, (address, *_) in enumerate(lines)}
    code = []
    for i, (_, guard, opcode, operands) in enumerate(lines):
        successors = [i + 1] if i + 1 < len(lines) else []
        if opcode in ("EXIT", "RET") and not guard:
            successors = []
        elif opcode in ("BRA", "CALL"):
            # A branch may have a condition among its operands too. A call may be a plain jump, as
            # the compiler's exit from a long loop is, or it may return.
            *conditions, target = operands.split(",")
            if opcode == "BRA" and not guard and not conditions:
                successors = []
            successors.append(index_of[int(target, 16)])
        code.append(Instruction(opcode, tuple(successors)))
    return code


def loop_paths(code, opcode):
    """Every way once through the innermost loop that has all instructions with this opcode.

    A path is a tuple of opcodes. It goes through any inner loop just once.
    """
    places = [i for i, instruction in enumerate(code) if instruction.opcode == opcode]
    loops = [
        (first, last)
        for last in range(places[-1], len(code))
        for first in code[last].successors
        if first <= places[0]
    ]
    assert loops, f"no loop has every {opcode}"
    first, last = min(loops, key=lambda loop: loop[1] - loop[0])

    @functools.cache
    def paths_from(start):
        end = start
        while end < last and code[end].successors == (end + 1,):
            end += 1
        run = tuple(instruction.opcode for instruction in code[start : end + 1])
        if end == last:
            return [run]
        return [
            run + rest for i in code[end].successors if end < i <= last for rest in paths_from(i)
        ]

    return paths_from(first)
