"""The update rules, by the names that `--optimizer` takes."""

from megatron.core.optimizer._adamw import AdamW
from megatron.core.optimizer._muon import Muon
from megatron.core.optimizer._rule import UpdateRule
from megatron.core.optimizer._sgd import SGD

RULES: dict[str, type[UpdateRule]] = {"adam": AdamW, "sgd": SGD, "muon": Muon}
