"""A kernel's PTX as the C function that `machine.c` runs for each thread."""

import re
from pathlib import Path
from typing import NamedTuple

from tests.ptx.instructions import Instruction

MACHINE = Path(__file__).with_name("machine.c").read_text()
START = """
static void run_thread(Thread* self, void** parameters, u32 program, u32 thread, u32 size) {
u64* r = self->r;
"""


class Translation(NamedTuple):
    c: str
    # For each block without branches, where its counted instructions come from: a file of the kernel and a line.
    blocks: list[list[tuple[str, int]]]


def translate(ptx):
    files = {number: Path(path).name for number, path in re.findall(r'\.file\s+(\d+) "(.*?)"', ptx)}
    lines = [line.partition("//")[0].strip() for line in ptx.partition(".section")[0].splitlines()]
    registers, blocks, body, resumes, place = {}, [], [], [], ("", 0)

    def start_block():
        body.append(f"visits[{len(blocks)}] += thread % WARP == 0;")
        blocks.append([])

    start_block()
    for number, line in list(enumerate(lines, 1))[lines.index("{") :]:
        if line.startswith(".loc\t"):
            place = files[line.split()[1]], int(line.split()[2])
        elif line.endswith(":"):
            if not line.startswith(("$L__tmp", "$L__func")):
                body.append(line.replace("$", ""))
                start_block()
        else:
            for text in (part.strip("{} \t") if line[:1] in "{}" else part.strip() for part in line.split(";")):
                if text and text[0] != ".":
                    instruction = Instruction(text, registers, number)
                    body.append(instruction.c)
                    blocks[-1] += [place] * instruction.is_counted
                    resumes += [f"case {number}: goto resume_{number};"] * instruction.waits
                    if instruction.name in ("bra", "ret"):
                        start_block()
    sizes = f"#define REGISTERS {len(registers) + 1}\n#define BLOCKS {len(blocks)}\n"
    return Translation("\n".join([sizes, MACHINE, START, "switch (self->resume) {", *resumes, "}", *body, "}"]), blocks)
