# FSDP2: parameters, gradients and optimizer state are split over all ranks.
name: fsdp
