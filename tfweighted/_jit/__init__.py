"""One door through which the library runs its pure functions quickly.

Nothing outside this package knows how a call is run: as written, as a graph, or by XLA.
"""

from tfweighted._jit.door import run
from tfweighted._jit.engines import is_compiling
from tfweighted._jit.foreign import call_foreign
from tfweighted._jit.locking import run_locked
from tfweighted._jit.snapshot import Snapshot

__all__ = ["Snapshot", "call_foreign", "is_compiling", "run", "run_locked"]
