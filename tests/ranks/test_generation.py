"""task=generate, including each failure that was reported against other tools."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from ranks_pool import TINY, cpu_ranks, live, run_benchmark
from test_accuracy import check, miscompiled

from distbench.compile.compiler import compiling
from distbench.config.compose import load_config
from distbench.workload import decoding
from distbench.workload.assemble import build_model, build_plain
from distbench.workload.kept_cache import KeptCache
from distbench.workload.prepare import prepare
from distbench.workload.tasks import make_task

CPU = torch.device("cpu")
GENERATE = ("task=generate", "generate.max_new_tokens=4", "compile=eager")
BEAMS = ("model=gpt_bigcode", "generate.num_beams=5", "generate.num_return_sequences=5")


def all_match(result, tokens):
    accuracy = result.accuracy
    return (result.status, accuracy.tokens_matching, accuracy.tokens_compared) == ("pass", tokens, tokens)


def test_figures_and_one_graph_for_all_layers_and_tokens(pair):
    result = pair.benchmark(*GENERATE, "model.config.num_hidden_layers=5", "generate.max_new_tokens=6")
    assert all_match(result, 2 * 2 * 6)
    assert (result.compile.graphs, result.compile.graph_breaks, result.accuracy.tensors) == (2, 0, 6)
    # Every block in prefill and in each decoding pass, of both steps; and never in the eager arm.
    assert (result.compiled.compiled_calls, result.eager.compiled_calls) == (2 * 6 * 5, 0)
    for arm in (result.eager, result.compiled):
        assert (arm.tokens_per_step, arm.peak_memory_bytes > 0) == (24, True)
        assert 0 < arm.ttft_ms < arm.step_ms
        assert 0 < arm.token_latency_ms["p50"] <= arm.token_latency_ms["p99"] < max(arm.samples_ms)
        assert arm.decode_tokens_per_s > 20 * 1000 / max(arm.samples_ms)


@pytest.mark.parametrize(
    "overrides",
    [
        "model=nanogpt",
        "model=nanogpt parallel=ddp generate.num_beams=2 generate.do_sample=true",
        "model=bart generate.num_beams=2",
        "model=whisper",
        "model=llama parallel=fsdp1",
        "model=llama parallel=none compile.scope=model",
    ],
)
def test_models_and_strategies(pair, overrides):
    assert all_match(pair.benchmark(*GENERATE, *overrides.split(), "accuracy=only"), 2 * 2 * 4)


def test_wrong_logits_fail_though_they_pick_the_same_tokens(pair):
    [verdict] = pair.call(check, [GENERATE], miscompiled)[0]
    assert (verdict.status, verdict.stage, verdict.failed_tensors) == ("fail_accuracy", "compiling", 4)


def with_every_token_tied(ranks):
    """The head's rows are all but equal, so that rounding picks the token."""
    construct = transformers.LlamaForCausalLM.post_init

    def tie(model):
        construct(model)
        head = model.lm_head.weight.data
        head.copy_(head[:1] + 1e-7 * head)

    with mock.patch.object(transformers.LlamaForCausalLM, "post_init", tie):
        return run_benchmark(ranks, [*TINY, *GENERATE, "generate.max_new_tokens=8", "accuracy=only"])


def test_near_ties_do_not_fail_a_right_model(single):
    [result] = single.call(with_every_token_tied)
    assert (result.status, result.accuracy.tensors) == ("pass", 8)


def test_fresh_config_takes_the_models_special_tokens(pair):
    overrides = ["model=hf_T5_generate", "compile=eager", "accuracy=only"]
    settings = prepare(load_config([*TINY, *overrides]), cpu_ranks(1)).generation_config
    assert (settings.decoder_start_token_id, settings.pad_token_id, settings.eos_token_id) == (0, 0, 1)
    assert all_match(pair.benchmark(*overrides), 2 * 2 * 8)


def twice_compiled(ranks):
    config = load_config([*TINY, *GENERATE, "generate.temperature=2"])
    workload = prepare(config, ranks)
    with compiling(config.compile, blocks=2) as compiler:
        task, runs = make_task(build_model(workload, compiler), workload), []
        before = copy.deepcopy(vars(workload.generation_config))
        for _ in range(2):
            with compiler.arm("compiled"):
                runs.append((task.generate(workload.step_batches(0)[0]).tokens.tolist(), compiler.graphs))
    return runs, before, vars(workload.generation_config)


def test_two_calls_on_one_config(pair):
    (first, second), before, after = pair.call(twice_compiled)[0]
    assert first == second
    assert after == before
    assert (type(after["eos_token_id"]), type(after["pad_token_id"])) == (int, int)


def test_compiled_sampling_with_penalties_on_left_padded_prompts(single):
    settings = (
        "repetition_penalty=1.13 temperature=0.72 top_k=0 top_p=0.725 eos_token_id=198 max_new_tokens=64"
    )
    overrides = ["model=gpt2", "task=generate", "batch_size=3", *(f"generate.{s}" for s in settings.split())]
    result = single.benchmark(*overrides, "compile=aot_eager", "accuracy=only")
    assert all_match(result, result.accuracy.tokens_compared)
    assert (result.accuracy.tensors, result.compile.graphs) == (64, 2)
    prompts = decoding.make_prompts({"input_ids": torch.full((3, 8), 7)}, encoder_decoder=False, pad=1)
    assert prompts["input_ids"][:, :3].tolist() == [[7, 7, 7], [1, 7, 7], [1, 1, 7]]
    assert prompts["attention_mask"].tolist() == (prompts["input_ids"] == 7).tolist()


def test_multi_query_beams_under_inductor(pair):
    assert all_match(pair.benchmark(*GENERATE, *BEAMS, "compile=inductor", "accuracy=only"), 2 * 2 * 5 * 4)


def test_multi_query_beams_under_onnx_runtime(single):
    result = single.benchmark(*GENERATE, *BEAMS, "compile=onnx")
    assert all_match(result, 2 * 5 * 4)
    assert (result.compile.graphs, result.compiled.compiled_calls) == (2, 2 * 4)


def tokens_of_the_first_timed_step(ranks, overrides):
    with live(ranks, overrides) as (model, workload):
        # Warm-up, counting and the memory probe draw the first three.
        return make_task(model, workload).generate(workload.step_batches(3)[0]).tokens[0].tolist()


def test_ranks_that_end_at_different_lengths(pair):
    overrides = [*GENERATE, "compile=none", "batch_size=1", "steps=1", "generate.max_new_tokens=8"]
    early, late = pair.call(tokens_of_the_first_timed_step, overrides)
    end = next(token for token in early if token not in late)
    result = pair.benchmark(*overrides, f"generate.eos_token_id={end}")
    assert early.index(end) < 7
    assert (result.status, result.eager.tokens_per_step) == ("pass", early.index(end) + 1 + 8)
    assert result.eager.mfu is None  # the counted step was of another length


def nanogpt_with_and_without_a_cache(ranks):
    config = load_config([*TINY, *GENERATE, "model=nanogpt", "parallel=none"])
    workload = prepare(config, ranks)
    model, passes = build_plain(workload, ranks.device, lambda value: value), []
    made = make_task(model, workload).generate(workload.step_batches(0)[0], lambda x: passes.append(x) or x)
    prompt = made.prompts["input_ids"][1][made.prompts["attention_mask"][1].bool()]
    with torch.no_grad():
        whole = model(torch.cat([prompt, made.tokens[1, :-1]])[None])["logits"][0, -4:]
    return (torch.stack(passes)[:, 1] - whole).abs().max().item()


def test_nanogpt_cache_and_padding_give_the_logits_of_a_plain_pass(single):
    assert single.call(nanogpt_with_and_without_a_cache)[0] < 1e-5


def test_pretrained_model_shows_its_text(single):
    source, prompt = "google-t5/t5-small", ("data=tests/fixtures/prose.txt", "seq_len=24")
    hub = ("model=hf", "size=full", f"model.hub={source}", "model.pretrained=true", *prompt)
    result = single.benchmark(*GENERATE, *hub, "parallel=none", "compile=none", "accuracy=false", "steps=1")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    with open("tests/fixtures/prose.txt") as text:
        tokens = tokenizer(text.read(), return_tensors="pt").input_ids[:, :24]
    plain = transformers.AutoModelForSeq2SeqLM.from_pretrained(source).generate(tokens, max_new_tokens=4)
    assert result.quality.sample["text"] == tokenizer.decode(plain[0], skip_special_tokens=True) != ""


def with_kept_cache(ranks, overrides):
    """A whole run as under CUDA graphs, and the cache's address and mark in each pass of the first model."""
    passes, take = [], KeptCache.take

    def watch(kept, output):
        take(kept, output)
        cache = output[decoding.CACHE]
        keys = getattr(cache, "self_attention_cache", cache).layers[-1].keys
        passes.append((kept, keys.data_ptr(), hasattr(keys, "_dynamo_static_input_type")))

    with (
        mock.patch("distbench.workload.tasks.generate.uses_cuda_graphs", lambda *_: True),
        mock.patch.object(KeptCache, "take", watch),
    ):
        result = run_benchmark(ranks, [*TINY, "task=generate", "generate.max_new_tokens=3", *overrides])
    return result, [(address, static) for kept, address, static in passes if kept is passes[0][0]]


@pytest.mark.parametrize(("model", "backend"), [("llama", "aot_eager"), ("t5", "none")])
def test_cuda_graphs_get_one_cache_at_a_fixed_address(pair, model, backend):
    result, passes = pair.call(with_kept_cache, [f"model={model}", f"compile={backend}"])[0]
    assert (result.status, result.accuracy.tokens_matching) == ("pass", result.accuracy.tokens_compared)
    assert len(passes) > 12 and set(passes) == {(passes[0][0], True)}


def test_amp_generates_where_the_cache_gives_values_the_dtype_of_the_keys(monkeypatch):
    own = decoding._LAZY_INITIALIZATION

    def as_in_older_releases(layer, keys, values):
        own(layer, keys, values.to(keys.dtype))

    monkeypatch.setattr(decoding, "_LAZY_INITIALIZATION", as_in_older_releases)
    keys = ["model=llama", "task=generate", "precision=amp", "parallel=none", "generate.max_new_tokens=3"]
    workload = prepare(load_config([*TINY, "compile=none", *keys]), cpu_ranks(1))
    with compiling(workload.config.compile, blocks=2) as compiler:
        task = make_task(build_model(workload, compiler), workload)
    [batch] = workload.step_batches(0)
    assert task.free_run(batch, plain=False) == task.free_run(batch, plain=True)
