"""What every rank of a pool has loaded. Ranks on the CPU are forked from a process that has imported it."""

import gc
import importlib
import os

os.environ["OMP_NUM_THREADS"] = "1"  # OpenMP reads it as torch loads

gc.disable()
for name in ("distbench.benchmark", "transformers.models.llama.modeling_llama"):
    importlib.import_module(name)
gc.freeze()  # a benchmark collects garbage several times, and each would walk all that was ever imported
gc.enable()
