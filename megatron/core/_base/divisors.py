"""The ways in which a number can be split evenly."""

from collections.abc import Iterator
from math import isqrt


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def divisor_list(number: int) -> str:
    """List the divisors for a message."""
    return ", ".join(map(str, divisors(number)))


def indivisible(flag: str, value: int, by_flag: str, by: int) -> Iterator[str]:
    if value % by:
        yield f"{flag} {value} cannot be split over {by_flag} {by}; sizes that work: {divisor_list(value)}."
