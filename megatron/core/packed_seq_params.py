"""Several sequences laid end to end in one row."""

from dataclasses import dataclass

from torch import Tensor

from megatron.core._base.errors import UserError

__all__ = ["PackedSeqParams"]


@dataclass
class PackedSeqParams:
    """Tells a model where the sequences lie that are packed into one row.

    The lengths are cumulative, from 0, before any split over context-parallel ranks.

    If the sequences are padded, each at its end, the `_padded` lengths say where they lie.
    """

    qkv_format: str | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_kv: Tensor | None = None
    cu_seqlens_q_padded: Tensor | None = None
    cu_seqlens_kv_padded: Tensor | None = None
    max_seqlen_q: int | None = None
    max_seqlen_kv: int | None = None

    def cuts(self, length: int) -> tuple[int, ...]:
        """Return where the sequences begin and end. Tokens past the last, up to `length`, are one more."""
        given = self._given_boundaries()
        if given[0] != 0 or given[-1] > length or sorted(given) != given:
            raise UserError(f"cu_seqlens {given} must rise from 0 to at most the row's {length} tokens.")
        return tuple(dict.fromkeys([*given, length]))

    def _given_boundaries(self) -> list[int]:
        """Read the tensors anew each time, as a caller may fill one object again for each batch."""
        queries = self.cu_seqlens_q if self.cu_seqlens_q_padded is None else self.cu_seqlens_q_padded
        if self.qkv_format != "thd" or queries is None:
            raise UserError('PackedSeqParams needs qkv_format="thd" and cu_seqlens_q.')
        for name, expected in ("cu_seqlens_kv", self.cu_seqlens_q), ("cu_seqlens_kv_padded", queries):
            keys = getattr(self, name)
            if keys is not None and expected is not None and keys.tolist() != expected.tolist():
                raise UserError(
                    f"{name} {keys.tolist()} differs from the queries' {expected.tolist()}. "
                    "Only self-attention is supported; give the same lengths, or leave it out."
                )
        return queries.tolist()
