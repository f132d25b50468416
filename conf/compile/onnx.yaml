# torch.export and ONNX Runtime on the CPU, for task=infer and task=generate. Needs the onnx extra.
name: onnx
scope: model
