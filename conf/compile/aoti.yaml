# torch.export and AOTInductor, for task=infer and task=generate.
name: aoti
scope: model
