"""What one step of each task is."""

from torch import nn

from distbench.config.schema import Config
from distbench.workload.tasks.infer import Inference
from distbench.workload.tasks.task import Task
from distbench.workload.tasks.train import Training
from distbench.workload.workload import Workload


def task_type(config: Config) -> type[Task]:
    if config.generates:
        from distbench.workload.tasks.generate import Generation  # transformers takes seconds to import

        return Generation
    return Training if config.trains else Inference


def make_task(model: nn.Module, workload: Workload) -> Task:
    return task_type(workload.config)(model, workload)
