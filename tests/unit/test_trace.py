"""Traces as a GPU gives them, and the findings of more ranks than a test can start."""

import json
from dataclasses import asdict

import pytest

from distbench.config.compose import load_config
from distbench.measure import findings
from distbench.measure.profile import Traced, hides_products
from distbench.measure.trace import kernel_part, operator_part, read_events, read_step
from distbench.results.record import Arm, ExpertLoad, ModelFacts, Result, Sharding, StepProfile


@pytest.mark.parametrize(
    ("part", "kernel", "operator"),
    [
        ("products", "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64", ""),
        ("products", "nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT", ""),
        ("products", "Cijk_Alik_Bljk_BBS_BH_MT256x256x64", ""),
        ("products", "a_name_of_next_year", "aten::_scaled_mm"),
        ("products", "a_name_of_next_year", "aten::_grouped_mm"),
        ("products", "triton_tem_fused_mm_3", "triton_tem_fused_mm_3"),
        (
            "attention",
            "void pytorch_flash::flash_bwd_dq_dk_dv_loop_seqk_parallel_kernel<cutlass::half_t>",
            "",
        ),
        ("attention", "fmha_cutlassF_bf16_aligned_64x128_rf_sm80", ""),
        ("attention", "cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16", ""),
        ("attention", "triton_tem_fused_flex_attention_0", ""),
        ("attention", "a_name_of_next_year", "aten::_flash_attention_backward"),
        ("elementwise", "triton_poi_fused__scaled_dot_product_flash_attention_mul_2", ""),
        ("elementwise", "triton_red_fused_addmm_convolution_sum_1", ""),
        ("elementwise", "void at::native::vectorized_elementwise_kernel<4, convert_float>", "aten::copy_"),
        ("elementwise", "multi_tensor_apply_kernel", "aten::_fused_adamw_"),
        ("communication", "ncclDevKernel_AllGather_RING_LL", "record_param_comms"),
    ],
)
def test_kernels_are_told_apart(part, kernel, operator):
    assert kernel_part(kernel, operator) == part


def test_operators_are_told_apart():
    names = {
        "products": "mm addmm bmm baddbmm linear matmul convolution_backward mkldnn_convolution _int_mm",
        "attention": "_scaled_dot_product_flash_attention_for_cpu _cudnn_attention_backward",
        "elementwise": "_scaled_dot_product_attention_math lgamma upsample_bilinear2d _softmax embedding sum",
    }
    for part, operators in names.items():
        assert {name: operator_part(f"aten::{name}") for name in operators.split()} == dict.fromkeys(
            operators.split(), part
        )
    assert operator_part("mkldnn::_linear_pointwise") == operator_part("mkl::_mkl_linear") == "products"


def test_each_moment_of_a_gpus_step_goes_to_one_part(tmp_path):
    def event(category, name, start_ms, end_ms, link=0):
        times = {"ts": 1000 * start_ms, "dur": 1000 * (end_ms - start_ms)}
        return {"ph": "X", "cat": category, "name": name, "tid": 1, "args": {"External id": link}} | times

    events = [
        {"ph": "M", "name": "process_name", "args": {"name": "python"}},
        event("kernel", "gemm_before_the_step", 0, 9),
        event("user_annotation", "distbench:eager", 10, 110),
        event("gpu_user_annotation", "distbench:eager", 12, 105),
        event("user_annotation", "distbench:optimizer", 90, 110),
        event("cpu_op", "aten::mm", 10, 95, link=7),  # the host's time is not the device's
        event("kernel", "unheard_of", 15, 45, link=7),
        event("kernel", "flash_fwd_kernel", 45, 55),
        event("kernel", "ncclDevKernel_ReduceScatter", 40, 80),  # 15 ms hidden, and 5 more by the next
        event("kernel", "elementwise_kernel", 75, 90),
        event("gpu_memcpy", "Memcpy DtoD", 88, 93),
    ]
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    step = read_step(read_events(tmp_path / "trace.json"), "eager", 3, {})
    assert step.parts_ms == {
        "products": 30,
        "attention": 10,
        "elementwise": 18,
        "communication": 20,
        "idle": 22,
    }
    assert (step.step_ms, step.optimizer_ms, step.backward_ms, step.exposed_communication_ms) == (
        100,
        20,
        None,
        20,
    )


@pytest.mark.parametrize(
    ("keys", "on_cpu", "hidden"),
    [
        ([], True, False),
        (["compile.mode=max-autotune"], True, True),
        (["compile.mode=max-autotune"], False, False),
        (["compile=onnx", "task=infer", "parallel=none"], False, True),
    ],
)
def test_parts_are_withheld_where_products_would_pass_for_other_work(keys, on_cpu, hidden):
    assert hides_products(load_config(keys).compile, on_cpu) == hidden


def on_512_ranks(*exposed_ms, saw_device=True, keys=(), **fields):
    """The findings of steps of 1,000 ms. Each argument gives one traced step's wait by rank."""
    config = load_config(["batch_size=1", *keys])
    environment = {"hosts": [f"node{rank // 8}" for rank in range(512)], "nodes": 64}
    result = Result(
        config=asdict(config), model=ModelFacts("llama"), environment=environment, eager=Arm(1000), **fields
    )
    traces = [
        Traced([StepProfile(rank, 1000, 300, 600, 100, wait(rank), 0, {}) for rank in range(512)], saw_device)
        for wait in exposed_ms
    ]
    return {finding.cause: finding.sentence for finding in findings.from_traces(traces, result, config)}


def test_a_slow_node_is_named_whichever_of_its_ranks_is_slowest():
    def slow_node(worst):
        return lambda rank: 400 if rank // 8 != 37 else 10 if rank == worst else 50

    [(cause, sentence)] = on_512_ranks(slow_node(297), slow_node(301), slow_node(301)).items()
    assert cause == "straggler"
    assert sentence.startswith("rank 301 on node37 holds the others up: it needs 990.0 ms")
    assert "a typical rank 600.0 ms, and 7 more rank(s)" in sentence and "device on node37;" in sentence


def test_a_rank_that_is_slow_once_is_no_straggler():
    assert on_512_ranks(lambda rank: 400 * (rank != 5), lambda rank: 400 * (rank != 6)) == {}


def test_communication_across_nodes_suggests_hsdp_only_if_every_step_shows_it():
    [sentence] = on_512_ranks(lambda _: 300, lambda _: 350, lambda _: 400).values()
    assert "35% of a traced eager step" in sentence and "parallel=hsdp" in sentence
    assert on_512_ranks(lambda _: 300, lambda _: 240) == {}
    assert on_512_ranks(lambda _: 300, saw_device=False) == {}


def test_an_axis_that_sends_most_gets_a_lower_degree():
    def remedy(tensor_bytes):
        sharding = Sharding("fsdp", 512, 0, 0, axis_bytes={"dp_shard": 100, "tensor": tensor_bytes})
        return on_512_ranks(lambda _: 300, keys=["parallel.tensor=8"], sharding=sharding)[
            "exposed_communication"
        ]

    assert remedy(101).endswith("try parallel.tensor=4")
    assert remedy(99).endswith("parallel=hsdp or batch_size=2")


def test_a_straggler_under_an_uneven_router_is_not_blamed_on_its_device_first():
    found = on_512_ranks(lambda rank: 400 * (rank != 5), expert_load=ExpertLoad("learned", 4.0, 1.7))
    assert "up to 1.70 times its share of the tokens, so try routing=balanced" in found["straggler"]
