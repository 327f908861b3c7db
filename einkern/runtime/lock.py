"""The one lock under which einkern traces, compiles and links. Running compiled code never takes it."""

import os
import threading

LOCK = threading.RLock()

# A fork waits for it, so that a child never inherits LLVM or the table of interned nodes half way through a change.
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)
