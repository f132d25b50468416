# What each lever of recipe=tuned is worth: the stock run, all levers, and all but one.
grids:
  - recipe: stock,tuned
  - {recipe: tuned, tuned.chunked_loss: false}
  - {recipe: tuned, tuned.compiled_loss: false}
  - {recipe: tuned, tuned.fused_optimizer: false}
  - {recipe: tuned, tuned.end_units: false}
  - {recipe: tuned, tuned.keep_last_block: false}
  - {recipe: tuned, tuned.keep_memory: false}
  - {recipe: tuned, tuned.shared_memory: false}
  - {recipe: tuned, tuned.labelled_only: false}
  - {recipe: tuned, tuned.padded_head: false}
  - {recipe: tuned, tuned.recompute_pointwise: false}
  - {recipe: tuned, tuned.optimizer_in_backward: false}
  - {recipe: tuned, tuned.keep_gathered: false}
  - {recipe: tuned, tuned.direct_collectives: false}
