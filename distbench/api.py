"""The public functions. `import distbench` loads this file, and with it torch, only when one is used."""

from distbench.live.loop import clip_grad_norm, data_rank, optimizer_in_backward
from distbench.live.parallelize import parallelize
from distbench.recording.recorder import Recorder, record

__all__ = ["Recorder", "clip_grad_norm", "data_rank", "optimizer_in_backward", "parallelize", "record"]
