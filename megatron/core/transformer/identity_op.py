"""A part that a spec leaves out."""

from typing import Any

from torch import nn

__all__ = ["IdentityOp"]


class IdentityOp(nn.Identity):
    """Returns its first argument, in the place of a part that a spec leaves out."""

    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        return x
