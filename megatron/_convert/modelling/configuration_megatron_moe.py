"""The settings of a model trained with megatron-moe, under Megatron's names."""

from typing import Any, ClassVar

from transformers import Cache, PretrainedConfig
from transformers.modeling_outputs import CausalLMOutputWithPast

CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
"""Its name in this version of transformers."""
CACHES_RECURRENCES = hasattr(Cache, "get_recurrent_states_to_keep")


class MegatronMoeConfig(PretrainedConfig):
    """It has no defaults for the model: `config.json` gives every setting."""

    model_type = "megatron_moe"
    keys_to_ignore_at_inference: ClassVar = [CACHE]

    def __init__(self, use_cache: bool = True, **settings: Any) -> None:
        super().__init__(**settings)
        is_recurrent = "linear_attention" in settings.get("layer_types", ())
        self.use_cache = use_cache and (CACHES_RECURRENCES or not is_recurrent)
