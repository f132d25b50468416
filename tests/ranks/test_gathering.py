"""The ranks exchange weights and gradients as tensors. Only small things are pickled through gloo."""

import pickle
from unittest import mock

import torch.distributed as dist
from ranks_pool import TINY, run_benchmark


def pickled_bytes(ranks, overrides):
    sizes, gather = [], dist.all_gather_object

    def counting(values, value, **more):
        sizes.append(len(pickle.dumps(value)))
        return gather(values, value, **more)

    with mock.patch.object(dist, "all_gather_object", counting):
        return run_benchmark(ranks, overrides), sum(sizes)


def test_the_check_of_fsdp1_pickles_no_weights(pair):
    keys = [*TINY, "parallel=fsdp1", "compile=none", "accuracy=only", "model.config.vocab_size=8192"]
    (result, sent), _ = pair.call(pickled_bytes, keys)
    assert (result.status, result.accuracy.scope) == ("pass", "full")
    assert 0 < sent < 0.01 * 4 * result.model.parameters
