# One model under each strategy. hsdp needs an even number of ranks.
grids:
  - parallel: fsdp,hsdp,fsdp1,ddp
  - parallel: fsdp
    parallel.reshard_after_forward: false
