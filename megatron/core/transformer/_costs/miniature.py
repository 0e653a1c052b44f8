"""What parts share when they shrink their settings for `megatron verify-layout`."""


def at_least(least: int, multiple: int) -> int:
    """Round `least` up to a multiple."""
    return -(-least // multiple) * multiple
