"""The rotary rotation in one pass. Its gradient is the opposite rotation."""

import triton
import triton.language as tl
from torch import Tensor

from megatron.core._kernels._triton.common import read, write


def turn(x: Tensor, angles: Tensor, interleaved: bool, cos_gain: float, sin_gain: float) -> Tensor:
    angles = angles.contiguous().expand(*x.shape[:2], 1, -1)
    length, batch, heads, channels = x.shape
    turned = angles.shape[-1]
    pairs, rest = triton.next_power_of_2(turned // 2), triton.next_power_of_2(channels - turned)
    at_once = min(triton.next_power_of_2(heads), 32)
    result = x.new_empty(x.shape)
    _rotate[(length * batch, triton.cdiv(heads, at_once))](
        x, angles, result, batch, *x.stride(),
        angles.stride(0), angles.stride(1), float(cos_gain), float(sin_gain),
        heads, channels, turned, interleaved, at_once, pairs, rest,
    )  # fmt: skip
    return result


@triton.jit(do_not_specialize=["batch"])
def _rotate(
    x, angles, result, batch, position_stride, sample_stride, head_stride, channel_stride,
    angle_position_stride, angle_sample_stride, cos_gain, sin_gain,
    HEADS: tl.constexpr, CHANNELS: tl.constexpr, TURNED: tl.constexpr, INTERLEAVED: tl.constexpr,
    AT_ONCE: tl.constexpr, PAIRS: tl.constexpr, REST: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    position, sample = token // batch, token % batch
    head, pair = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None], tl.arange(0, PAIRS)[None, :]
    x += position * position_stride + sample * sample_stride + head.to(tl.int64) * head_stride
    result += (token * HEADS + head) * CHANNELS
    if INTERLEAVED:
        first, second = 2 * pair, 2 * pair + 1
    else:
        first, second = pair, pair + TURNED // 2
    angles += position * angle_position_stride + sample * angle_sample_stride
    angle = read(angles + first, pair < TURNED // 2)
    cos, sin = cos_gain * tl.cos(angle), sin_gain * tl.sin(angle)
    mask = (head < HEADS) & (pair < TURNED // 2)
    a, b = (
        read(x + first.to(tl.int64) * channel_stride, mask),
        read(x + second.to(tl.int64) * channel_stride, mask),
    )
    write(result + first, a * cos - b * sin, mask)
    write(result + second, b * cos + a * sin, mask)
    if CHANNELS > TURNED:
        rest = TURNED + tl.arange(0, REST)[None, :]
        has_rest = (head < HEADS) & (rest < CHANNELS)
        tl.store(result + rest, tl.load(x + rest.to(tl.int64) * channel_stride, has_rest), has_rest)
