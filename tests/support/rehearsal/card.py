"""Stands for `torch.cuda`: one machine, with a card for each rank."""

import os
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

from support.rehearsal import faults, streams

_NAMES = {(7, 0): "V100", (8, 0): "A100", (9, 0): "H100", (10, 0): "B200"}
_BYTES = 80 * 2**30
_HostGenerator = torch.Generator
_capability = None
_device_generators = {}


class _DeviceGenerator(_HostGenerator):
    device = torch.device("cuda")

    def __init__(self):
        _device_generators[self._cdata] = self  # An operator's argument is another Python object.


class _AnyGenerator(type):
    def __instancecheck__(cls, instance):
        return isinstance(instance, _HostGenerator)

    def __call__(cls, device="cpu"):
        return _DeviceGenerator() if torch.device(device).type == "cuda" else _HostGenerator(device)


_default_generators = defaultdict(_DeviceGenerator)


def generator_for(operator, kwargs):
    """Random numbers on the device come from the device's generator, and leave the host's alone."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return nullcontext()
    if kwargs.get("generator") is None:
        return _drawing_from(_default_generators[current_device()])
    if kwargs["generator"]._cdata not in _device_generators:
        faults.fail(f"{operator} mixes the host's generator with a device tensor")
    return nullcontext()


@contextmanager
def _drawing_from(generator):
    state = torch.default_generator.get_state()
    torch.default_generator.set_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(state)


def device_count():
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE") or 1)


def current_device():
    return streams.current.index


def set_device(device):
    index = device if isinstance(device, int) else torch.device(device).index
    if index is not None and index >= 0:
        streams.current.index = index


@contextmanager
def _on_device(device):
    earlier = current_device()
    set_device(device)
    try:
        yield
    finally:
        set_device(earlier)


def get_device_capability(device=None):
    return _capability


def get_device_properties(device=None):
    major, minor = _capability
    return SimpleNamespace(
        name=f"Rehearsed {_NAMES.get(_capability, 'GPU')}",
        major=major,
        minor=minor,
        total_memory=_BYTES,
        multi_processor_count=4,
        shared_memory_per_block_optin=(227 if major >= 9 else 163) * 1024,
        uuid=f"rehearsed-{current_device()}",
    )


def install(capability):
    global _capability
    _capability = tuple(capability)
    torch.Generator = _AnyGenerator("Generator", (), {})
    stand_ins = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "init": lambda: None,
        "_lazy_init": lambda: None,
        "device_count": device_count,
        "current_device": current_device,
        "set_device": set_device,
        "device": _on_device,
        "get_device_name": lambda device=None: get_device_properties().name,
        "get_device_capability": get_device_capability,
        "get_device_properties": get_device_properties,
        "is_bf16_supported": lambda including_emulation=True: _capability >= (8, 0),
        "default_generators": _default_generators,
        "manual_seed": lambda seed: _default_generators[current_device()].manual_seed(seed),
        "manual_seed_all": lambda seed: [
            _default_generators[i].manual_seed(seed) for i in range(device_count())
        ],
        "get_rng_state": lambda device=None: _default_generators[current_device()].get_state(),
        "set_rng_state": lambda state, device=None: _default_generators[current_device()].set_state(state),
        "Stream": streams.Stream,
        "Event": streams.Event,
        "stream": lambda stream: stream or nullcontext(),
        "current_stream": streams.current_stream,
        "default_stream": lambda device=None: streams.DEFAULT,
        "synchronize": streams.synchronize,
        "is_current_stream_capturing": lambda: False,
        # The rehearsal has no allocator, and so no figures of one.
        "memory_stats": lambda device=None: defaultdict(int),
        "memory_allocated": lambda device=None: 0,
        "max_memory_allocated": lambda device=None: 0,
        "reset_peak_memory_stats": lambda device=None: None,
        "mem_get_info": lambda device=None: (_BYTES, _BYTES),
        "empty_cache": lambda: None,
    }
    vars(torch.cuda).update(stand_ins)
    torch.cuda.nccl.version = lambda: (2, 28, 0)
