"""Choosing radices for a label count. Plain integer arithmetic, with no tensors."""

import math
import operator
from collections.abc import Iterator
from typing import Any

MAX_CODES = 2**62
"""Codes are 64-bit integers."""
MAX_AXES = 62
MAX_EXACT = 10**13
"""The largest count that `exact=True` factorises."""

GROUP_SIZE = 32
SMALL_TREE = 2**15
"""Up to here groups of half the size route better at the same cost."""
MAX_GRID_RADIX = 16
MAX_TOP_RADIX = 4096
"""Up to here one dense product over a tree's first level costs less than another level of search."""


def whole_number(name: str, value: Any, least: int, most: int = MAX_CODES) -> int:
    """Return `value` as an int, or raise a ValueError unless it is a whole number from `least` to `most`."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or not least <= number <= most:
        raise ValueError(f"{name} is {value!r}, but must be a whole number from {least} to {most:,}")
    return number


def plan_radices(
    num_labels: int, num_axes: int | None = None, *, uniform: bool = False, exact: bool = False
) -> tuple[int, ...]:
    """Return the ascending radices of least sum whose product is at least `num_labels`.

    Ties go to the fewest axes, then to the most even radices.

    Args:
        num_axes: Use this many axes.
        uniform: Give every axis the same radix.
        exact: Make the product equal `num_labels`, so that every code names a label.
    """
    num_labels = whole_number("num_labels", num_labels, 2, MAX_EXACT if exact else MAX_CODES)
    if num_axes is None:
        axis_counts = range(1, num_labels.bit_length() + 1)
    else:
        num_axes = whole_number("num_axes", num_axes, 1, MAX_AXES)
        axis_counts = range(num_axes, num_axes + 1)

    if uniform:
        plans = [(_root_up(num_labels, axes),) * axes for axes in axis_counts]
    elif not exact:
        plans = [_even_cover(num_labels, axes) for axes in axis_counts]
    elif num_axes is None:
        plans = [_least_factors(num_labels)]
    else:
        plans = list(_factorisations(num_labels, num_axes))

    plans = [plan for plan in plans if not exact or math.prod(plan) == num_labels]
    if not plans:
        raise ValueError(
            f"{num_labels} is not a product of {num_axes} {'equal ' if uniform else ''}radices of 2 or more; "
            "change num_axes or drop exact=True"
        )
    return min(plans, key=lambda plan: (sum(plan), len(plan), sum(radix * radix for radix in plan)))


def plan_tree(num_labels: int) -> tuple[int, ...]:
    """Return the radices that make a tree's search cheapest: small groups under one wide first level."""
    radices = [min(GROUP_SIZE // 2 if num_labels <= SMALL_TREE else GROUP_SIZE, _root_up(num_labels, 2))]
    prefixes = -(-num_labels // radices[0])
    while prefixes > MAX_TOP_RADIX:
        radices.append(GROUP_SIZE)
        prefixes = -(-prefixes // GROUP_SIZE)
    return (*radices, prefixes) if prefixes > 1 else (num_labels,)


def plan_component(size: int) -> tuple[int, ...]:
    """Return the radices of one component of a grid. Each axis is a step in time, so they are few, and still small."""
    return next(plan for axes in range(1, MAX_AXES) if max(plan := plan_radices(size, axes)) <= MAX_GRID_RADIX)


def _root_up(number: int, degree: int) -> int:
    root = max(2, int(number ** (1 / degree) * (1 - 1e-12)))
    return number if degree == 1 else next(r for r in range(root, number + 1) if r**degree >= number)


def _even_cover(number: int, axes: int) -> tuple[int, ...]:
    # For a given sum the most even radices have the largest product, so only they need trying.
    high = _root_up(number, axes)
    low = max(2, high - 1)
    plans = ((low,) * (axes - raised) + (high,) * raised for raised in range(axes + 1))
    return next(plan for plan in plans if math.prod(plan) >= number)


def _primes(number: int) -> list[int]:
    primes, trial = [], 2
    while trial * trial <= number:
        if number % trial:
            trial += 1 if trial == 2 else 2
        else:
            primes.append(trial)
            number //= trial
    return [*primes, number]


def _least_factors(number: int) -> tuple[int, ...]:
    # Splitting a composite always lowers the sum, except for 4 = 2 x 2, which saves an axis.
    primes = _primes(number)
    fours = primes.count(2) // 2
    return tuple(sorted([4] * fours + primes[2 * fours :]))


def _factorisations(number: int, axes: int) -> Iterator[tuple[int, ...]]:
    """Yield ascending factorisations into `axes` factors, among them all those of least sum."""
    primes = _primes(number)
    divisors = {1}
    for prime in primes:
        divisors |= {divisor * prime for divisor in divisors}
    best = math.inf

    # Factors are taken largest first, the most even choice leading, so the bound bites early.
    def extend(rest: int, left: int, taken: tuple[int, ...], choices: list[int]) -> Iterator[tuple[int, ...]]:
        nonlocal best
        if left == 1:
            if rest in choices and sum(taken) + rest <= best:
                best = sum(taken) + rest
                yield (rest, *taken)
            return
        choices = [choice for choice in choices if rest % choice == 0]
        largest_prime = next((prime for prime in reversed(primes) if rest % prime == 0), 1)
        for index, factor in enumerate(choices):
            if factor**left < rest or factor < largest_prime:
                continue
            remaining = rest // factor
            if sum(taken) + factor + (left - 1) * remaining ** (1 / (left - 1)) > best + 1e-3:
                break
            if sum(remaining % prime**power == 0 for prime, power in powers) >= left - 1:
                yield from extend(remaining, left - 1, (factor, *taken), choices[: index + 1])

    powers = [(prime, primes[: index + 1].count(prime)) for index, prime in enumerate(primes)]
    yield from extend(number, axes, (), sorted(divisors)[1:])
