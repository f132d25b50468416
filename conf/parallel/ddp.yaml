# A whole copy on each rank; gradients are averaged.
name: ddp
