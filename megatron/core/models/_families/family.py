"""What a family of Hugging Face models is: tables that serve import and export alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from megatron.core._base.errors import UserError
from megatron.core.models._families import fields, names
from megatron.core.models._families.fields import Translation, Values
from megatron.core.models.gpt._config import GPTConfig


@dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str
    flags: Mapping[str, str]
    """Config fields that are flags under another name."""
    translations: tuple[Translation, ...]
    implied: Values
    """Flags that the family always has."""
    only: Values
    """Config fields of which one value is supported."""
    defaults: Values = field(default_factory=dict)
    """What `transformers` assumes for an absent field. Sizes have none."""
    rows: Mapping[str, names.Row]
    layers: str = "model.layers"
    keeps_mtp: bool = False
    """Whether its files hold multi-token prediction, as further layers that `transformers` does not run."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """What else its files may hold, by the start of the tensors' names."""
    runs_as: str | None = None
    """The `model_type` whose code computes it, if `transformers` does not know its own."""

    @property
    def has_experts(self) -> bool:
        return "num_moe_experts" in self.flags.values()

    @property
    def stacks_experts(self) -> bool:
        """Say whether its files have one tensor for all of a layer's experts."""
        return any(name.endswith("[{}]") for row in self.rows.values() for name in row.theirs)

    def but(self, architecture: str, *translations: Translation, **changes: Any) -> "Family":
        """Copy this family, with more entries in its tables of fields, and any other attribute replaced."""
        for table in changes.keys() & {"flags", "implied", "only", "defaults"}:
            changes[table] = getattr(self, table) | changes[table]
        return replace(
            self, architecture=architecture, translations=self.translations + translations, **changes
        )

    def read(self, config: Values) -> Values:
        """Return the flags that `config` describes."""
        config = self.defaults | config
        fields.require(config, is_causal=True, **self.only)
        if config.get("per_layer_config"):
            raise UserError("per_layer_config is not supported")
        flags = self.implied | {flag: config[name] for name, flag in self.flags.items()}
        for translation in self.translations:
            flags |= translation.read(config)
        return flags

    def write(self, ours: GPTConfig) -> Values:
        config = {"architectures": [self.architecture], **self.only}
        config |= {name: getattr(ours, flag) for name, flag in self.flags.items()}
        for translation in self.translations:
            config |= translation.write(ours)
        if self.keeps_mtp:
            config["num_nextn_predict_layers"] = ours.mtp_num_layers or 0
        return config

    def row(self, key: str, expert: int | None, ours: GPTConfig) -> names.Row:
        return names.row_of(key, expert, self.rows, self.layers, ours.num_layers)
