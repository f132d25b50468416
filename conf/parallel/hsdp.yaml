# FSDP2 within each group of ranks, replicated across parallel.replicate groups.
name: hsdp
