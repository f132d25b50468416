"""Python imports this as each process of a test starts, since this folder is on their PYTHONPATH.

Garbage collection takes a fifth of a short launch: while torch loads, and again as Python exits.
The main job leaves this folder out, and so runs just as a user's does.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
