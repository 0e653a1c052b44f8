calls = []


def fused_layer_norm_affine(input, weight, bias, normalized_shape, eps=1e-6, memory_efficient=False):
    assert bias.dtype == input.dtype and bias.shape == weight.shape
    centred = input.float() - input.float().mean(-1, keepdim=True)
    return (_scaled("layer", centred, input, weight, normalized_shape, eps) + bias).to(input.dtype)


def fused_rms_norm_affine(input, weight, normalized_shape, eps=1e-6, memory_efficient=False):
    return _scaled("rms", input.float(), input, weight, normalized_shape, eps).to(input.dtype)


def _scaled(kind, wide, input, weight, normalized_shape, eps):
    assert weight.dtype == input.dtype and type(eps) is float
    assert tuple(normalized_shape) == weight.shape == input.shape[-1:]
    calls.append(kind)
    return wide / (wide.square().mean(-1, keepdim=True) + eps).sqrt() * weight
