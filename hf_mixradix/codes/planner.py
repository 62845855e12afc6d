"""Choosing the radices for a number of labels. Plain integer arithmetic, with no tensors."""

import math
import operator
from collections.abc import Iterator

MAX_CODES = 2**62
"""Codes are 64-bit integers."""
MAX_AXES = 62
MAX_EXACT = 10**13
"""The largest number of labels that `exact=True` factorises."""

# Margins for floating-point roots, so that rounding never skips the right answer.
ROOT_MARGIN = 1e-12
SUM_MARGIN = 1e-3

# Chosen by hand.
GROUP_SIZE = 32
"""The number of children of a tree's inner node."""
SMALL_TREE = 2**15
SMALL_TREE_GROUP_SIZE = 16
"""Up to `SMALL_TREE` labels, smaller leaf groups route better at the same cost."""
MAX_TOP_RADIX = 4096
"""Up to here, one dense product over a tree's first level costs less than searching another level."""
MAX_GRID_RADIX = 16


def whole_number(name: str, value: object, least: int, most: int = MAX_CODES) -> int:
    """Return `value` as an int, or raise a ValueError unless it is a whole number from `least` to `most`."""
    try:
        number = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or not least <= number <= most:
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
        axis_counts = list(range(1, num_labels.bit_length() + 1))
    else:
        num_axes = whole_number("num_axes", num_axes, 1, MAX_AXES)
        axis_counts = [num_axes]

    if uniform:
        plans = [(_ceil_root(num_labels, axes),) * axes for axes in axis_counts]
    elif not exact:
        plans = [_most_even_radices(num_labels, axes) for axes in axis_counts]
    elif num_axes is None:
        plans = [_least_sum_factors(num_labels)]
    else:
        plans = list(_FactorSearch(num_labels).factorisations(num_axes))

    if exact:
        plans = [plan for plan in plans if math.prod(plan) == num_labels]
    if not plans:
        kind = "equal radices" if uniform else "radices"
        raise ValueError(
            f"{num_labels} is not a product of {num_axes} {kind} of 2 or more; change num_axes or drop exact=True"
        )
    return min(plans, key=_plan_cost)


def plan_tree(num_labels: int) -> tuple[int, ...]:
    """Return the radices that make a tree's search cheapest: small groups under one wide first level."""
    leaf_group_size = SMALL_TREE_GROUP_SIZE if num_labels <= SMALL_TREE else GROUP_SIZE
    leaf_group_size = min(leaf_group_size, _ceil_root(num_labels, 2))
    radices = [leaf_group_size]
    top_radix = _ceil_divide(num_labels, leaf_group_size)
    while top_radix > MAX_TOP_RADIX:
        radices.append(GROUP_SIZE)
        top_radix = _ceil_divide(top_radix, GROUP_SIZE)
    if top_radix <= 1:
        return (num_labels,)
    return (*radices, top_radix)


def plan_component(size: int) -> tuple[int, ...]:
    """Return the radices of one component of a grid.

    The axes are decoded one after another, so this takes the fewest that keep every radix within `MAX_GRID_RADIX`.
    """
    plans = (plan_radices(size, num_axes) for num_axes in range(1, MAX_AXES))
    return next(plan for plan in plans if max(plan) <= MAX_GRID_RADIX)


def _plan_cost(plan: tuple[int, ...]) -> tuple[int, int, int]:
    unevenness = sum(radix * radix for radix in plan)
    return sum(plan), len(plan), unevenness


def _ceil_divide(number: int, divisor: int) -> int:
    return -(-number // divisor)


def _ceil_root(number: int, degree: int) -> int:
    """Return the least radix whose power of `degree` is at least `number`."""
    if degree == 1:
        return number
    root = max(2, int(number ** (1 / degree) * (1 - ROOT_MARGIN)))
    while root**degree < number:
        root += 1
    return root


def _most_even_radices(number: int, num_axes: int) -> tuple[int, ...]:
    """Return the radices of least sum whose product is at least `number`.

    For a given sum the most even radices have the largest product, so only those that differ by 1 need trying.
    """
    high = _ceil_root(number, num_axes)
    low = max(2, high - 1)
    plans = ((low,) * (num_axes - num_high) + (high,) * num_high for num_high in range(num_axes + 1))
    return next(plan for plan in plans if math.prod(plan) >= number)


def _prime_factors(number: int) -> list[int]:
    """Return the prime factors in ascending order, with repeats."""
    primes = []
    trial = 2
    while trial * trial <= number:
        if number % trial == 0:
            primes.append(trial)
            number //= trial
        else:
            trial += 1 if trial == 2 else 2
    return [*primes, number]


def _least_sum_factors(number: int) -> tuple[int, ...]:
    """Return the factorisation of least sum, with the fewest factors."""
    # Splitting a composite always lowers the sum, except for 4 = 2 x 2, and there keeping the 4 saves an axis.
    primes = _prime_factors(number)
    num_fours = primes.count(2) // 2
    return tuple(sorted([4] * num_fours + primes[2 * num_fours :]))


class _FactorSearch:
    """A branch-and-bound search for the factorisations of a number that have the least sum."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.primes = _prime_factors(number)
        self.prime_powers = [
            prime**exponent for prime in set(self.primes) for exponent in range(1, self.primes.count(prime) + 1)
        ]
        self.best_sum = math.inf

    def factorisations(self, num_factors: int) -> Iterator[tuple[int, ...]]:
        """Yield ascending factorisations into `num_factors` factors, among them all those of least sum."""
        divisors = {1}
        for prime in self.primes:
            divisors |= {divisor * prime for divisor in divisors}
        yield from self._extend((), self.number, num_factors, sorted(divisors - {1}))

    def _extend(
        self, chosen: tuple[int, ...], rest: int, num_factors: int, candidates: list[int]
    ) -> Iterator[tuple[int, ...]]:
        """Yield `chosen` after each way to split `rest` into `num_factors` of the ascending `candidates`.

        The largest factor is chosen first. Its smallest value is the most even choice, so the bound tightens early.
        """
        chosen_sum = sum(chosen)
        if num_factors == 1:
            if rest in candidates and chosen_sum + rest <= self.best_sum:
                self.best_sum = chosen_sum + rest
                yield (rest, *chosen)
            return

        candidates = [candidate for candidate in candidates if rest % candidate == 0]
        largest_prime = next((prime for prime in reversed(self.primes) if rest % prime == 0), 1)
        num_others = num_factors - 1
        for index, factor in enumerate(candidates):
            can_be_largest = factor**num_factors >= rest and factor >= largest_prime
            if not can_be_largest:
                continue
            quotient = rest // factor
            # The other factors have the least sum when they are all equal.
            lower_bound = chosen_sum + factor + num_others * quotient ** (1 / num_others)
            if lower_bound > self.best_sum + SUM_MARGIN:
                break
            if self._count_prime_factors(quotient) >= num_others:
                yield from self._extend((factor, *chosen), quotient, num_others, candidates[: index + 1])

    def _count_prime_factors(self, divisor: int) -> int:
        """Return how many prime factors, with repeats, a divisor of the number has."""
        return len([power for power in self.prime_powers if divisor % power == 0])
