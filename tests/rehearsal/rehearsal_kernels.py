"""A kernel whose result depends on the order of its programs."""

import triton
import triton.language as tl


@triton.jit
def add_atomically(total, values):
    tl.atomic_add(total, tl.load(values + tl.program_id(0)))
