# Dynamo and AOTAutograd, with the eager kernels.
name: aot_eager
