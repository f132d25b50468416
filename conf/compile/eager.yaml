# Dynamo alone: the captured graph runs as it is.
name: eager
