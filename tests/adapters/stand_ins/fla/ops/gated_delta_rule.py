import torch

calls = []


def chunk_gated_delta_rule(
    q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False
):
    """As in version 0.5.2: [batch, tokens, heads, ...], and decays from fp32 running sums in chunks of 64."""
    assert q.shape == k.shape and q.dtype == k.dtype == v.dtype and k.shape[3] <= 256
    assert (
        v.shape[:2] == k.shape[:2] and v.shape[2] % k.shape[2] == 0 and g.shape == beta.shape == v.shape[:3]
    )
    assert initial_state is None and not output_final_state
    calls.append(v.shape)
    q, k = (x.float().repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    if use_qk_l2norm_in_kernel:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q = q * (k.shape[3] ** -0.5 if scale is None else scale)
    sums = [chunk.float().cumsum(1) for chunk in g.split(64, dim=1)]
    decays = torch.cat([x.diff(dim=1, prepend=torch.zeros_like(x[:, :1])) for x in sums], dim=1).exp()
    state, outputs = q.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]), []
    for t in range(v.shape[1]):
        state = state * decays[:, t, :, None, None]
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bhk,bhv->bhkv", k[:, t], error * beta[:, t, :, None])
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state))
    return torch.stack(outputs, dim=1).to(v.dtype), None
