"""What kind of thing a parameter is. Weight decay, Muon and muP each treat the kinds differently."""

from megatron.core._base import stack_rows
from megatron.core._base.errors import UserError
from megatron.core._base.sharding import Placed

_VOCABULARY_MATRICES = ("embedding.word_embeddings.weight", "output_layer.weight")


def is_bias_or_gain(parameter: Placed) -> bool:
    """Biases go by name as well as by shape, since those of stacked experts have two dimensions."""
    return parameter.tensor.ndim <= 1 or parameter.key.endswith(".bias")


def is_of_a_qk_norm(parameter: Placed) -> bool:
    return "q_layernorm." in parameter.key or "k_layernorm." in parameter.key


def is_embedding_or_output(parameter: Placed) -> bool:
    """Say whether Megatron would know it as the word embedding or the output layer."""
    is_marked = _mark(parameter, "is_embedding_or_output_parameter", False)
    return is_marked or parameter.key.endswith(_VOCABULARY_MATRICES)


def is_matrix(parameter: Placed) -> bool:
    """Say whether it is a matrix, or one for each expert, that may be updated as a whole."""
    has_opted_out = not _mark(parameter, "use_muon", True)
    if has_opted_out or is_bias_or_gain(parameter) or _has_a_row_for_each_token(parameter):
        return False
    return _dimensions(parameter) == 2


def is_hidden(parameter: Placed) -> bool:
    """Say whether muP takes both its inputs and its outputs to grow with the model's width."""
    is_embedding = _has_a_row_for_each_token(parameter) or "embedding" in parameter.key.lower()
    return _dimensions(parameter) >= 2 and not is_embedding and not is_bias_or_gain(parameter)


def _mark(parameter: Placed, attribute: str, default: bool) -> bool:
    """Read an attribute that the caller may have set on what `named_parameters` gave."""
    marks = {bool(getattr(shown, attribute, default)) for shown in stack_rows.as_shown(parameter.tensor)}
    if len(marks) > 1:
        raise UserError(
            f"The experts of {parameter.key} are updated together; give them the same {attribute}."
        )
    return marks.pop()


def _has_a_row_for_each_token(parameter: Placed) -> bool:
    is_table = parameter.sharding.is_vocabulary or parameter.is_torch_embedding
    return is_table or is_embedding_or_output(parameter)


def _dimensions(parameter: Placed) -> int:
    """Count them without the one along which experts are stacked."""
    return parameter.tensor.ndim - parameter.sharding.is_expert
