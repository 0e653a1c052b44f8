"""The cost of self-attention, grouped or latent."""

from megatron.core.transformer.dot_product_attention import _SMALLEST_BLOCK
from megatron.training._plan import pieces
from megatron.training._plan.costs import Cost, chain, kernel, transfer
from megatron.training._plan.run import Run


def attention(run: Run) -> Cost:
    return _latent(run) if run.args.multi_latent_attention else _grouped(run)


def has_mask(run: Run) -> bool:
    return run.args.reset_attention_mask or run.args.dataloader_inter_document_masking


def _grouped(run: Run) -> Cost:
    c, unit = run.args, run.tokens * run.width
    heads, groups = c.num_attention_heads // run.tp, max(c.num_query_groups // run.tp, 1)
    queries, keys = heads * c.kv_channels, groups * c.kv_channels
    whole = (c.num_attention_heads + 2 * c.num_query_groups) * c.kv_channels
    projection, mixed = pieces.column(run, c.hidden_size, whole / run.tp), whole / run.tp
    if run.tp > c.num_query_groups:
        projection, mixed = chain(projection, pieces.gather(run, "tp", unit * whole)), whole
    is_normed = c.qk_layernorm or c.qk_layernorm_full_width
    is_rotated = c.position_embedding_type in ("rope", "yarn")
    new_queries = queries * (is_normed or is_rotated or heads > groups > 1)
    new_keys = keys * (is_normed or is_rotated)
    core, keeps_keys = _core(run, heads, groups, c.kv_channels, c.kv_channels)
    if pieces.is_recomputed(run, ("core_attn",)):
        core, keeps_keys = core.recomputed(0), True
    # The values are a view of the projection's output, and keep all of it.
    inputs = new_queries + new_keys * keeps_keys
    inputs += mixed * (keeps_keys or not new_queries)
    turning = kernel(unit * inputs, unit * (queries + keys) * is_rotated, calls=16 * is_rotated)
    return chain(
        projection,
        _head_norms(run, queries + keys).beside(unit * mixed) if is_normed else Cost(),
        turning,
        core,
        pieces.row(run, queries),
    )


def _head_norms(run: Run, channels: int) -> Cost:
    if not run.args.qk_layernorm_full_width or run.tp == 1:
        return pieces.norm(run, run.tokens * channels)
    means = pieces.summed(run, "tp", 2 * run.tokens * 4 * (1 + (run.args.normalization == "LayerNorm")))
    return chain(transfer(means, means), kernel(8 * run.tokens * channels, 16 * run.tokens * channels))


def _latent(run: Run) -> Cost:
    c, unit, own = run.args, run.tokens * run.width, run.own_tokens
    heads, key_size = c.num_attention_heads // run.tp, c.qk_head_dim + c.qk_pos_emb_head_dim
    q_rank, compressed = c.q_lora_rank or 0, c.kv_lora_rank + c.qk_pos_emb_head_dim
    down = pieces.linear(run, own, c.hidden_size, q_rank + compressed)
    norms = pieces.norm(run, own * (q_rank + c.kv_lora_rank)) if c.qk_layernorm else Cost()
    latents = own * run.width * (q_rank + compressed)
    expanded = heads * (c.qk_head_dim + c.v_head_dim)
    core, keeps_keys = _core(run, heads, heads, key_size, c.v_head_dim)
    inputs = heads * key_size * (1 + keeps_keys) + expanded * keeps_keys
    attend = chain(
        pieces.column(run, q_rank or c.hidden_size, heads * key_size, keeps_input=bool(q_rank)),
        pieces.column(run, c.kv_lora_rank, expanded),
        pieces.enter_tp(run, unit * c.qk_pos_emb_head_dim),
        kernel(unit * inputs, unit * heads * key_size, calls=24),
        core,
    )
    attend = pieces.selectively(run, ("core_attn", "mla_up_proj"), attend, latents)
    return chain(down, norms, attend, pieces.row(run, heads * c.v_head_dim))


def _core(run: Run, heads: int, groups: int, key_size: int, value_size: int) -> tuple[Cost, bool]:
    """Its cost without inputs and output. It keeps the given queries; the flag is for keys and values."""
    c, batch = run.args, run.args.micro_batch_size
    blocks = _blocks(run)
    scores, seen = batch * sum(q * k for q, k in blocks), batch * sum(k for _, k in blocks)
    flops = run.tokens * min(c.seq_length, 2 * blocks[-1][1]) * heads * (key_size + value_size)
    whole = run.tokens * run.cp * groups * (key_size + value_size) * run.width
    sent = pieces.gather(run, "cp", whole)
    queries, output = (run.tokens * heads * size * run.width for size in (key_size, value_size))
    kept = 4 * run.tokens * heads + whole * (run.cp > 1) + output * (len(blocks) > 1)
    passing = 2 * output + queries + whole * (1 + (len(blocks) > 1))
    is_windowed = blocks[-1][1] < c.seq_length or len(blocks) > 2 * (run.cp > 1) + (run.cp == 1)
    is_masked, mask = has_mask(run) or is_windowed, scores if has_mask(run) else scores // batch
    repeats = not run.device.is_cpu and groups < heads and (is_masked or run.cp > 1 or run.width > 2)
    if run.device.is_cpu:  # The C++ keeps the given mask, and transposes it for each pass.
        kept, passing = kept + is_windowed * mask, passing + is_masked * mask // len(blocks)
    else:
        kept += is_masked * run.width * mask
    if repeats:
        kept += seen * heads * (key_size + value_size) * run.width - whole * (run.cp > 1)
    return chain(sent, kernel(kept, passing, flops, calls=len(blocks))), run.cp == 1 and not repeats


def _blocks(run: Run) -> list[tuple[int, int]]:
    """The queries and keys of each call of the kernel, on the first context-parallel rank."""
    length, left = run.args.seq_length, (run.args.window_size or (-1,))[0]
    size = length if run.cp == 1 else length // (2 * run.cp)
    spans = [(0, size)] if run.cp == 1 else [(0, size), (length - size, length)]
    if not 0 <= left < length - 1:
        return [(size, length if has_mask(run) else stop) for _, stop in spans]
    step = max(left, _SMALLEST_BLOCK)
    spans = [(first, min(first + step, stop)) for start, stop in spans for first in range(start, stop, step)]
    return [(stop - start, stop - max(start - left, 0)) for start, stop in spans]
