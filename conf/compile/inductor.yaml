# Dynamo, AOTAutograd and generated kernels.
name: inductor
