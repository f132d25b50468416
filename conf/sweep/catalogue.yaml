# Every architecture. The hf_* names are the same ones at torchbench's batch: see sweep=torchbench.
grids:
  - model: glob(*,exclude=[custom,hf,hf_*])
