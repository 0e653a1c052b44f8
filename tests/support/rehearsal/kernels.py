"""Triton's launches: interpreted, with the programs of a grid in a seeded random order."""

from collections import Counter

import torch

from support.interpreter import skip_idle_work
from support.rehearsal import atomics, faults, memory

launches = Counter()
"""By the kernel's name."""


def install():
    try:
        from triton.runtime import interpreter
    except ImportError:
        return
    _observe_launches(interpreter.InterpretedFunction)
    _shuffle_programs(interpreter.interpreter_builder)
    skip_idle_work()


def _observe_launches(kernel_class):
    run = kernel_class.run

    def observed(kernel, *args, **kwargs):
        name = kernel.fn.__name__
        with memory.unobserved():
            # A tensor descriptor has its tensor in `base`.
            tensors = memory.tensors_in(getattr(value, "base", value) for value in (*args, *kwargs.values()))
            if not all(map(memory.on_gpu, tensors)):
                faults.fail(f"the Triton kernel {name} is given a host tensor")
            before = [_bytes(tensor).clone() for tensor in tensors]
            run(kernel, *args, **kwargs)
            pairs = zip(tensors, before, strict=True)
            memory.launch(name, tensors, [tensor for tensor, old in pairs if not _bytes(tensor).equal(old)])
        launches[name] += 1

    kernel_class.run = observed


def _bytes(tensor):
    start, end = memory.span_of(tensor)
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())[start:end]


def _shuffle_programs(builder):
    set_size, set_index, orders = builder.set_grid_dim, builder.set_grid_idx, []

    def set_grid_dim(*sizes):
        orders[:] = [atomics.shuffled(size).tolist() for size in sizes]
        set_size(*sizes)

    def set_grid_idx(*indices):
        set_index(*(order[index] for order, index in zip(orders, indices, strict=True)))

    builder.set_grid_dim, builder.set_grid_idx = set_grid_dim, set_grid_idx
