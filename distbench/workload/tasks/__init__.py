"""What one step of each task is."""

from torch import nn

from distbench.workload.prepare import Workload
from distbench.workload.tasks.infer import Inference
from distbench.workload.tasks.train import Training

Task = Training | Inference


def make_task(model: nn.Module, workload: Workload) -> Task:
    if workload.config.task == "generate":
        from distbench.workload.tasks.generate import Generation  # transformers takes seconds to import

        return Generation(model, workload)
    return Training(model, workload) if workload.config.task == "train" else Inference(model, workload)
