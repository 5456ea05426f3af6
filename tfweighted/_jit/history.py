"""Decides when an eager call has come often enough to be worth a kernel.

A kernel costs about as much as a few hundred calls. Each object has a history of its own, so a
model whose shapes or options keep changing does not hold back any other.
"""

import collections
import weakref
from collections.abc import Callable, Hashable

from tfweighted._jit.calls import Call
from tfweighted._jit.engines import Engine

# A graph for all lengths is the second choice, so it waits to see whether the lengths repeat.
_CALLS_BEFORE_FIRST = {Engine.XLA: 2, Engine.GRAPH: 24}
# A call that has come this often has paid for a kernel, whatever else has come.
_CALLS_THAT_PAY = 256
# A history forgets its counts when it holds this many, so that it stays small.
_MOST_COUNTS = 1024


class Repeats:
    """Counts calls. Each kernel doubles the count that the next needs, which keeps them few."""

    def __init__(self, engine: Engine) -> None:
        self._counts = collections.Counter[Call]()
        self.engine = engine
        # The next kernel needs this many more calls than the first.
        self._extra_calls = 0

    def add(self, call: Call) -> None:
        if len(self._counts) >= _MOST_COUNTS:
            self._counts.clear()
        self._counts[call] += 1

    def earns_kernel(self, call: Call) -> bool:
        """Whether to make a kernel for `call` now. If so, the counting starts again."""
        count = self._counts[call]
        # Among many lengths, a few come twice by chance.
        mostly_repeats = self._counts.total() >= 2 * len(self._counts)
        needed = _CALLS_BEFORE_FIRST[self.engine] + self._extra_calls
        is_hot = mostly_repeats and count >= needed
        if not is_hot and count < _CALLS_THAT_PAY:
            return False
        self._counts.clear()
        self._extra_calls = min(2 * self._extra_calls + 1, _CALLS_THAT_PAY)
        return True


# A history counts the calls of one function for one owner, in the form that each engine takes.
type History = dict[Engine, Repeats]
_Histories = collections.defaultdict[Hashable, History]
# The keys are ids, because a user's object need not be hashable.
_by_owner: dict[int, _Histories] = {}


def of(owner: object, function: Callable[..., object]) -> History:
    """The history of `owner`'s calls of `function`.

    An owner's first call counts for its class, so that `Huber()(...)` in a loop gets a kernel too.
    """
    if id(owner) not in _by_owner:
        _start(owner)
        owner = type(owner)
        if id(owner) not in _by_owner:
            _start(owner)
    return _by_owner[id(owner)][function]


def _start(owner: object) -> None:
    _by_owner[id(owner)] = collections.defaultdict(
        lambda: {engine: Repeats(engine) for engine in _CALLS_BEFORE_FIRST}
    )
    weakref.finalize(owner, _by_owner.pop, id(owner), None)
