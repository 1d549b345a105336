"""The tensor cores idle if the prompt kernel spends too many instructions on anything else."""

import pytest
import sass
from emulated import need

from harness.paths import BIN

LIBRARY = BIN.parent / "kernels/cuda/libkvrelay_cuda.a"
KERNEL = "AttendInWarpsI13__nv_bfloat16Li128E"  # AttendInWarps<__nv_bfloat16, 128>

# What a thread does for a tile of 32 slots, with heads of 128 elements.
NUM_PRODUCTS = 64  # HMMA: half for the scores, and half for the values.
NUM_COPIES = 8  # LDGSTS: its share of a later tile.
NUM_SUMS = 64  # FMUL: it rescales each when the tile brings a new largest score.


def instructions_for_a_tile(paths):
    """The length of the shortest path that multiplies, fetches a later tile and rescales the sums.

    That is the most that a tile costs without a mask or a soft cap, both of which only add to it.
    Every instruction on the path counts, even one that its predicate turns off.
    """
    complete = [
        path
        for path in paths
        if path.count("HMMA") == NUM_PRODUCTS and path.count("LDGSTS") == NUM_COPIES
    ]
    assert complete, "no path does a whole tile's work; has the size of a tile changed?"
    # The soft cap multiplies too, but it also needs more of MUFU than the softmax alone does.
    fewest = min(path.count("MUFU") for path in complete)
    return min(
        len(path)
        for path in complete
        if path.count("MUFU") == fewest and path.count("FMUL") >= NUM_SUMS
    )


def test_an_unmasked_tile_takes_at_most_six_instructions_for_each_hmma():
    need("cuda")
    if not sass.has_tools():
        pytest.skip("cuobjdump or nvdisasm is not installed")
    if not sass.has_architecture(LIBRARY, "sm_80"):
        pytest.skip("the build has no code for sm_80")
    code = sass.parse(sass.disassemble(LIBRARY, "sm_80", KERNEL))
    assert instructions_for_a_tile(sass.loop_paths(code, "HMMA")) / NUM_PRODUCTS <= 6
