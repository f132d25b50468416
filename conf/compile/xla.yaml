# Dynamo's openxla back end, on the CPU. It needs an environment of its own: see docs/generation.md.
name: xla
