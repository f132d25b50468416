# The flat-parameter FullyShardedDataParallel, with use_orig_params.
name: fsdp1
