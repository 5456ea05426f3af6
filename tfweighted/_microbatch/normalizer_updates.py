"""Lets a normalizer see the whole batch and move once, although the batch is split.

The state pass makes the updates on the unsplit batch, and records the state after each. Every
micro-batch then reads those recorded states, and the last is committed at the end of the step.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

from tfweighted import _context
from tfweighted._compat.keras_objects import Variable
from tfweighted._context import NormalizerHistory, StepContext
from tfweighted._core.gradients import Tensors
from tfweighted._distribute import variables
from tfweighted._microbatch import rollback


class _LastUpdateDone(BaseException):
    """Skips the rest of the state pass. Keras would catch and reword an `Exception`."""


@contextlib.contextmanager
def record(context: StepContext) -> Iterator[None]:
    """Ends the forward pass in this scope at `context.update_limit`, and undoes its updates."""
    with contextlib.suppress(_LastUpdateDone):
        yield
    with rollback.pause_recording():
        _assign_values(context.normalizer_histories, 0)


def commit(histories: Mapping[int, NormalizerHistory]) -> None:
    """Gives each normalizer the state after its last recorded update."""
    _assign_values(histories, -1)


def intercept_update(
    normalizer: object, state_variables: Sequence[Variable], update: Callable[[], object]
) -> bool:
    """Counts or records an update that comes from a split batch. Returns whether it did.

    Args:
        normalizer: the object that has the statistics.
        state_variables: the variables that hold them.
        update: writes to those.
    """
    context = _context.get_forward_context()
    if context is None or not context.is_split:
        return False
    if context.is_nested:
        raise ValueError(
            "With `micro_batches`, `update` cannot run inside a `tf.function`, `tf.cond` or "
            "`tf.while_loop`. Move it out; to skip it for some data, give that weight zero."
        )
    context.update_counts[id(normalizer)] += 1
    if context.update_limit is not None:
        snapshot = rollback.Snapshot(state_variables)
        history = NormalizerHistory(snapshot.variables, [snapshot.values])
        with rollback.pause_recording():
            update()
        history = context.normalizer_histories.setdefault(id(normalizer), history)
        history.values.append(snapshot.read_current())
        if context.update_counts.total() == context.update_limit:
            raise _LastUpdateDone
    return True


def get_recorded_state(normalizer: object) -> Tensors | None:
    """Returns the state that an unsplit batch would see now, or None if the variables have it."""
    context = _context.get_forward_context()
    if context is None or id(normalizer) not in context.normalizer_histories:
        return None
    return context.normalizer_histories[id(normalizer)].values[
        context.update_counts[id(normalizer)]
    ]


def _assign_values(histories: Mapping[int, NormalizerHistory], index: int) -> None:
    for history in histories.values():
        for pair in zip(history.variables, history.values[index], strict=True):
            variables.assign_own(*pair)
