"""The lock round LLVM and the loading of libraries. No user's code runs under it, and no launch takes it."""

import os
import threading

LOCK = threading.RLock()

# A fork waits for it, so that a child never inherits LLVM half way through a change.
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)
