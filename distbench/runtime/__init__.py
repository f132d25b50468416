"""This process: its device, its peers, its memory and its dtypes."""

import logging

# transformers imports torchao wherever it is installed, and each rank would then warn of kernels and
# registrations that distbench does not use.
logging.getLogger("torchao").addFilter(lambda record: record.funcName != "<module>")
logging.getLogger("torch.utils._pytree").addFilter(lambda record: "Enum subclass" not in str(record.msg))
