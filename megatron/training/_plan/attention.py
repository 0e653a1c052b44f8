"""The cost of self-attention, grouped or latent."""

from megatron.core._kernels._attention_torch import QUERIES_PER_BLOCK
from megatron.training._plan import pieces
from megatron.training._plan.costs import Cost, chain, kernel, transfer
from megatron.training._plan.run import Run


def attention(run: Run) -> Cost:
    return _latent(run) if run.args.multi_latent_attention else _grouped(run)


def has_documents(run: Run) -> bool:
    return run.args.reset_attention_mask or run.args.dataloader_inter_document_masking


def boundary_bytes(run: Run) -> int:
    """What a micro-batch keeps of where its documents lie: offsets for each token, and tables for a row."""
    return (8 * run.tokens + 48 * run.args.seq_length) * has_documents(run)


def keys_in_a_row(run: Run) -> int:
    """Each of a context-parallel rank's two chunks has its own copy of the keys up to its end."""
    length = run.args.seq_length
    return length if run.cp == 1 else length + length // (2 * run.cp)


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
    left = (c.window_size or (-1,))[0]
    reach = c.seq_length if left < 0 else min(c.seq_length, 2 * (left + 1))
    flops = run.tokens * reach * heads * (key_size + value_size)
    of_a_token = groups * (key_size + value_size) * run.width
    own_keys = batch * keys_in_a_row(run) * of_a_token
    queries, output = (run.tokens * heads * size * run.width for size in (key_size, value_size))
    is_flash = not run.device.is_cpu and run.width == 2 and c.attention_kernel != "torch"
    lays_rows_end_to_end = is_flash and has_documents(run) and batch > 1
    copies_keys = run.cp > 1 or lays_rows_end_to_end
    kept = 4 * run.tokens * heads + output * lays_rows_end_to_end
    passing = 2 * output + queries + own_keys * (1 + copies_keys)
    if run.device.is_cpu:
        kept += own_keys * copies_keys
    elif is_flash:  # Backward sums the queries' gradient in fp32, and has the keys' for each query head.
        kept += own_keys * copies_keys
        passing += 2 * queries + (own_keys * heads // groups if groups < heads else 0)
    elif has_documents(run) or left >= 0 or run.cp > 1:  # In blocks, with four tensors of scores in backward.
        kept += own_keys * copies_keys
        passing += 16 * batch * heads * QUERIES_PER_BLOCK * keys_in_a_row(run)
    elif groups < heads:  # Torch's memory-efficient kernel has no grouped heads.
        kept, copies_keys = kept + own_keys * heads // groups, True
    sent = pieces.gather(run, "cp", run.tokens * run.cp * of_a_token)
    return chain(sent, kernel(kept, passing, flops)), not copies_keys
