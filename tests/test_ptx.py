"""The emulator notices what it is there for, on kernels written by hand."""

import pytest
import torch

pytest.importorskip("triton", reason="Triton is not installed on this platform")

from tests.ptx import emulator

PROGRAM = """
.file 1 "kernel.py"
{
.loc\t1 7 0
ld.param.b64 %%rd0, [kernel_param_0];
mov.u32 %%r0, %%tid.x;
mad.wide.s32 %%rd1, %%r0, 4, %%rd0;
%s
ret;
}
"""


def run(body):
    words = torch.arange(32, dtype=torch.int32)
    emulator.execute("by hand", PROGRAM % body, [("*i32", words)], 1, 1)
    return words.tolist()


def test_a_warp_sums_its_lanes_and_its_instructions_and_sectors_are_counted():
    emulator.instructions.pop("by hand", None)
    emulator.sectors.pop("by hand", None)
    body = "ld.global.b32 %r1, [%rd1];\nredux.sync.add.s32 %r2, %r1, -1;\nst.global.b32 [%rd1], %r2;"
    assert run(body) == [sum(range(32))] * 32
    assert (emulator.instructions["by hand"], emulator.sectors["by hand"]) == ({("kernel.py", 7): 5}, 4)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("ld.global.b32 %r1, [%rd1+4];", RuntimeError, "out of bounds"),
        ("ld.global.v2.b32 {%r1, %r2}, [%rd1];", RuntimeError, "misaligned"),
        ("setp.eq.s32 %p0, %r0, 3;\n@%p0 ret;\nredux.sync.add.s32 %r1, %r0, -1;", RuntimeError, "divergent"),
        ("$L__BB0_1:\nbar.warp.sync -1;\nbra $L__BB0_1;", RuntimeError, "does not end"),
        ("mul.f32 %r1, %r0, %r0;", NotImplementedError, "mul.f32"),
    ],
)
def test_a_fault_raises(body, error, message):
    with pytest.raises(error, match=message):
        run(body)
