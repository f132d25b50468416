# Weak scaling: each rank keeps its batch. Give your own nproc, or nodes to `distbench submit`.
grids:
  - nproc: 1,2,4,8
