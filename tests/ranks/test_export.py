"""compile=aoti and compile=onnx. Generation under ONNX Runtime is in test_generation.py."""

from ranks_pool import custom


def test_onnx_on_two_replicas_with_dynamic_shapes(pair):
    result = pair.benchmark("model=toy", "task=infer", "compile=onnx", "compile.dynamic=true", "steps=3")
    assert (result.status, result.sharding.strategy, result.compile.graphs) == ("pass", "none", 1)
    assert (result.seq_lens, result.compiled.compiled_calls, result.eager.compiled_calls) == (
        [16, 12, 8],
        3,
        0,
    )
    assert result.eager.peak_memory_bytes > 0
    assert (result.compiled.peak_memory_bytes, result.compression_ratio) == (None, None)


def test_wrong_export_is_caught(single):
    result = single.benchmark(*custom("wrong_in_last_block"), "task=infer", "compile=onnx", "accuracy=only")
    assert (result.status, result.accuracy.stage) == ("fail_accuracy", "compiling")


def test_aoti_with_dynamic_shapes_and_freezing(single):
    settings = ("compile=aoti", "compile.dynamic=true", "compile.freezing=true")
    result = single.benchmark("model=toy", "task=infer", *settings, "steps=3")
    assert (result.status, result.compile.graphs, result.compiled.compiled_calls) == ("pass", 1, 3)


def test_aoti_generates_with_static_shapes(single):
    one_layer = ("model=nanogpt", "model.config.n_layer=1", "generate.max_new_tokens=3")
    result = single.benchmark(*one_layer, "task=generate", "compile=aoti", "accuracy=only")
    assert (result.status, result.compile.graphs, result.accuracy.tokens_matching) == ("pass", 2, 6)
