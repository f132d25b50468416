"""The FLOP counter against closed formulas, in this process and without sharding."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from ranks_pool import TINY, cpu_ranks
from torch import nn

from distbench.config.compose import choices, load_config
from distbench.measure.counting import OpCounter
from distbench.models.blueprint import loss_of
from distbench.transforms.checkpointing import apply_checkpointing
from distbench.workload.assemble import build_plain
from distbench.workload.prepare import prepare

CPU = torch.device("cpu")


def counted(model, forward, train=True):
    counter = OpCounter(model)
    with counter.watch("forward"), torch.set_grad_enabled(train):
        loss = forward().sum()
    if train:
        with counter.watch("backward"):
            loss.backward()
    return counter


# The formulas give multiply-adds of the forward pass for one sequence. Training takes six FLOPs for each.
def layer(length, keys=None, ffn=2 * 128, kv=64, width=64):
    """Projections, feed-forward, then scores and their mixing."""
    return length * width * (2 * width + 2 * kv + ffn + 2 * (length if keys is None else keys))


def cross_attention(length, keys, width=64, source=64):
    return 2 * width * (length * width + keys * source + length * keys)


def masked_head(length, width=64):
    return length * width * (64 + 512)


def encoder_decoder(source, target, vocabulary):
    return 2 * (layer(source) + layer(target) + cross_attention(target, source)) + target * 64 * vocabulary


def unet():
    def resnet(pixels, channels=32):
        shortcut = pixels * channels * 32 if channels != 32 else 0
        return 9 * pixels * 32 * (channels + 32) + 128 * 32 + shortcut

    def transformer(pixels):
        gated = layer(pixels, ffn=3 * 128, kv=32, width=32)
        return 2 * pixels * 32 * 32 + gated + cross_attention(pixels, 77, 32, 32)

    down = resnet(64) + transformer(64) + 9 * 16 * 32 * 32 + resnet(16)
    middle = 2 * resnet(16) + transformer(16)
    up = 2 * resnet(16, 64) + 9 * 64 * 32 * 32 + 2 * (resnet(64, 64) + transformer(64))
    ends = 2 * 9 * 64 * 4 * 32 + 32 * 128 + 128 * 128
    # The latent, the time step and the prompt of four cross-attentions are data.
    return 6 * (down + middle + up + ends) - 2 * (9 * 64 * 4 * 32 + 32 * 128 + 4 * 2 * 77 * 32 * 32)


def latent_attention(length):
    """Queries through a rank of 32, keys and values through one of 16, and one rotary key for all heads."""
    return length * (64 * 32 + 32 * 128 + 64 * (16 + 16) + 16 * 128 + 64 * 64 + length * (128 + 64))


def hybrid():
    """Two chunks of 64 tokens. The gated DeltaNet has four heads, each with a state of 16 x 16."""
    with_state, in_chunk = 4 * 64 * 16 * 16, 4 * 64 * 64 * 16
    projections = 128 * 64 * (128 + 64 + 2 * 4 + 64 + 3 * 128) + (128 + 3) * 128 * 4
    gated = layer(128, ffn=3 * 128 + 64, kv=32)
    forward = projections + 2 * 3 * (with_state + in_chunk) + gated + 128 * 64 * 512
    # The first state takes no gradient and the last gives none. Each triangular solve has one as a product.
    return 6 * forward - 2 * 4 * with_state + 2 * 2 * 2 * in_chunk


MEL = 64 * 3 * 80 * 64  # Whisper's first convolution, whose input takes no gradient
AUDIO = MEL + 32 * 3 * 64 * 64
PATCHES = 16 * 3 * 8 * 8 * 64
# A patch has two frames. Two mergers make a token of four patches: one after each layer.
TOWER = 2 * PATCHES + 2 * layer(16) + 2 * 4 * 256 * (256 + 64)
# Of 16 blocks of 4 queries, two see all 64 keys, two see 5 blocks and the others 6.
BIGBIRD_KEYS = (2 * 64 + 2 * 20 + 12 * 24) / 16
# Scores come in 7 overlapping squares of 8, and each query mixes three half windows of 4.
LONGFORMER = layer(32, keys=0) + 64 * (7 * 8 * 8 + 32 * 12)
# Two heads of 16 see two chunks of 8. The second layer shares queries and keys, and hashes them.
REFORMER = 32 * (64 * 32 * (4 + 3) + 2 * (2 * 16 * 32 + 2 * 64 * 128) + 2 * 64 * 320)
A_SEQUENCE = {
    "toy": 6 * 16 * 32 * (2 * 32 + 2 * 2 * 128) - 2 * 16 * 32 * 32,
    "nanogpt": 6 * (2 * layer(32, ffn=2 * 256) + 32 * 64 * 512),
    "gpt2": 6 * (2 * layer(32, ffn=2 * 256) + 32 * 64 * 511),
    "gpt_bigcode": 6 * (2 * layer(32, ffn=2 * 256, kv=16) + 32 * 64 * 511),
    "llama": 6 * (2 * layer(32, ffn=3 * 176, kv=32) + 32 * 64 * 512),
    "mixtral": 6 * (2 * layer(32, ffn=2 * 3 * 128 + 4, kv=32) + 32 * 64 * 512),
    "qwen3_8b": 6 * (2 * layer(32, ffn=3 * 128, kv=32) + 32 * 64 * 512),
    "qwen3_30b_a3b": 6 * (2 * layer(32, ffn=2 * 3 * 32 + 8, kv=32) + 32 * 64 * 512),
    "gemma3_27b": 6 * (2 * layer(32, ffn=3 * 128, kv=32) + 32 * 64 * 512),
    "gpt_oss_20b": 6 * (2 * layer(32, ffn=2 * 3 * 32 + 4, kv=32) + 32 * 64 * 512),
    "deepseek_v3": 6 * (2 * latent_attention(32) + 32 * 64 * (3 * 128 + (1 + 2) * 3 * 32 + 8 + 512)),
    "qwen3_5_27b": hybrid(),
    "vit": 6 * (PATCHES + 2 * layer(17) + 64 * 10) - 2 * PATCHES,
    "qwen3_vl_8b": 6 * (TOWER + 2 * layer(32, ffn=3 * 128, kv=32) + 32 * 64 * 512) - 2 * 2 * PATCHES,
    "bert": 6 * (2 * layer(32) + masked_head(32)),
    "roberta": 6 * (2 * layer(32) + masked_head(32)),
    "distilbert": 6 * (2 * layer(32) + masked_head(32)),
    "albert": 6 * (32 * 32 * 64 + 4 * layer(32) + masked_head(32, width=32)),
    "longformer": 6 * (2 * LONGFORMER + masked_head(32)),
    "bigbird": 6 * (2 * layer(64, keys=BIGBIRD_KEYS) + masked_head(64)) + 2 * 64 * 64,  # an unused pooling
    "reformer": 6 * REFORMER + 2 * 32 * 32 * 2,
    "bart": 6 * encoder_decoder(32, 32, 511),
    "t5": 6 * encoder_decoder(32, 32, 512),
    "whisper": 6 * (AUDIO + encoder_decoder(32, 16, 511)) - 2 * MEL,
    "hf_Whisper": 6 * (AUDIO + 2 * layer(32) + 32 * 64 * 256 + 256 * 2) - 2 * MEL,
    "clip": 6 * (PATCHES + 2 * (layer(17) + layer(16)) + 2 * 64 * 32 + 4 * 32) - 2 * PATCHES,
    "stable_diffusion_unet": unet(),
}


@pytest.mark.parametrize("name", A_SEQUENCE)
def test_family_matches_its_formula(name):
    workload = prepare(load_config([*TINY, f"model={name}", "compile=none"]), cpu_ranks(1))
    model, [batch] = build_plain(workload, CPU, lambda weight: weight), workload.step_batches(0)
    counter = counted(model, lambda: loss_of(model(**batch)))
    assert counter.flops == workload.config.batch_size * A_SEQUENCE[name]
    assert counter.flops == counter.flops_with_all_experts
    beyond_window = 2 * 12 * 32 * 64 * (32 - 8) if name in ("gemma3_27b", "gpt_oss_20b") else 0
    assert counter.flops - counter.flops_within_windows == beyond_window


def test_every_family_has_a_formula():
    def family(name):
        model = load_config([f"model={name}"]).model
        return model.build or model.architecture.removeprefix("XLM")

    named = set(choices("model")) - {"custom", "hf"}
    assert set(map(family, named)) == set(map(family, A_SEQUENCE))


@pytest.mark.parametrize("dimensions", [1, 2, 3])
@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("transposed", [False, True])
def test_convolution(dimensions, groups, transposed):
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{dimensions}d")
    convolution = kind(4, 8, 3, stride=2, groups=groups)
    positions = (7 if transposed else 3) ** dimensions
    forward = 2 * 5 * positions * 3**dimensions * 4 * 8 // groups
    for of_input, of_weight in ((True, True), (True, False), (False, True), (False, False)):
        source = torch.randn(5, 4, *[7] * dimensions, requires_grad=of_input)
        convolution.weight.requires_grad = of_weight
        counter = counted(convolution, lambda source=source: convolution(source))
        assert counter.flops == (1 + of_input + of_weight) * forward


@pytest.mark.parametrize("trained", ["q", "k", "v", "qv", "qkv"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_fused_attention_counts_the_gradients_that_written_out_attention_takes(trained, checkpointed):
    query, key, value = (torch.randn(1, 2, 8, 16, requires_grad=name in trained) for name in "qkv")
    attention = nn.Module()
    attention.forward = F.scaled_dot_product_attention
    if checkpointed:
        apply_checkpointing(attention, "full")
    written_out = counted(None, lambda: (query @ key.mT).softmax(-1) @ value)
    assert counted(None, lambda: attention(query, key, value)).flops == written_out.flops


def test_fused_encoder_layer_is_counted_in_inference():
    encoder = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
    assert counted(encoder, lambda: encoder(torch.randn(1, 32, 64)), train=False).flops == 2 * layer(32)
    assert torch.backends.mha.get_fastpath_enabled()


def test_fallback_for_grouped_experts_counts_both_gradients():
    assert transformers.integrations.moe  # which registers the operator
    rows, weight = torch.randn(6, 8, requires_grad=True), torch.randn(2, 8, 4, requires_grad=True)
    ends = torch.tensor([2, 6], dtype=torch.int32)
    counter = counted(None, lambda: torch.ops.transformers.grouped_mm_fallback(rows, weight, ends))
    assert counter.flops == 6 * 6 * 8 * 4


def causal_model(model_type, **settings):
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(model_type, **sizes | heads | settings, use_cache=False)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def count_tokens(model, length, train=True, **inputs):
    tokens = torch.randint(1, 256, (1, length))
    return counted(model, lambda: model(input_ids=tokens, **inputs).logits, train)


@pytest.mark.parametrize(
    ("top_k", "variant"),
    [(1, "plain"), (2, "plain"), (1, "full"), (1, "selective"), (1, "frozen"), (1, "amp"), (1, "infer")],
)
def test_llama4_counts_its_active_experts(top_k, variant):
    settings = {"num_local_experts": 8, "num_experts_per_tok": top_k, "intermediate_size_mlp": 64}
    model = causal_model("llama4_text", **settings)
    for block in model.model.layers:
        block.feed_forward.experts.requires_grad_(variant != "frozen")
        if variant in ("full", "selective"):
            apply_checkpointing(block, variant)
    with torch.autocast("cpu", enabled=variant == "amp"):
        counter = count_tokens(model, 16, train=variant != "infer")
    others = (2 if variant == "infer" else 6) * (2 * layer(16, ffn=3 * 64 + 8, kv=32) + 16 * 64 * 256)
    an_expert = {"infer": 2, "frozen": 4}.get(variant, 6) * 2 * 16 * 3 * 64 * 64
    assert counter.flops == others + top_k * an_expert
    assert counter.flops_with_all_experts == others + 8 * an_expert


@pytest.mark.parametrize("length", [1, 16])
@pytest.mark.parametrize("kernel", ["eager", "batched_mm", "grouped_mm"])
def test_sparse_experts_are_not_discounted_again(kernel, length):
    model = causal_model("mixtral", num_local_experts=4, experts_implementation=kernel)
    counter = count_tokens(model, length)
    expected = 6 * (2 * layer(length, ffn=2 * 3 * 64 + 4, kv=32) + length * 64 * 256)
    assert counter.flops == counter.flops_with_all_experts == expected


class Mixture(nn.Module):
    """Runs all of four experts, in one of the usual ways."""

    def __init__(self, way, top_k):
        super().__init__()
        self.way, self.top_k = way, top_k
        self.router = nn.Linear(8, 4)
        self.stack = nn.Parameter(torch.randn(4, 8, 8))
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        gates = self.router(x).softmax(-1)
        if self.top_k == 1:
            gates = gates * F.one_hot(gates.argmax(-1), 4)
        elif self.top_k:
            gates = gates * (gates >= gates.topk(self.top_k).values[..., -1:])
        if self.way == "einsum":
            outputs = torch.einsum("bsd,edf->bsfe", x, self.stack)
        elif self.way == "slices":
            outputs = torch.stack([x @ weight for weight in self.stack], -1)
        else:
            outputs = torch.stack([expert(x) for expert in self.experts], -1)
        return (outputs * gates[..., None, :]).sum(-1)


@pytest.mark.parametrize("top_k", [1, 2, None])  # the last is a soft mixture, which needs them all
@pytest.mark.parametrize("way", ["einsum", "slices", "list"])
def test_own_dense_mixture(way, top_k):
    model, x = Mixture(way, top_k), torch.randn(2, 5, 8, requires_grad=True)
    assert counted(model, lambda: model(x)).flops == 6 * 10 * 8 * (4 + 8 * (top_k or 4))


ALTERNATING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.mark.parametrize(
    ("model_type", "settings", "keys"),
    [
        ("mistral", {"sliding_window": 4}, (4, 4)),
        ("mistral", {"sliding_window": 4, "attn_implementation": "eager"}, (4, 4)),
        ("mistral", {"sliding_window": 4, "attention_dropout": 0.1}, (4, 4)),
        ("mistral", {"sliding_window": 64}, (32, 32)),
        ("gemma3_text", ALTERNATING, (4, 32)),
        ("gpt_oss", ALTERNATING | {"num_local_experts": 4, "num_experts_per_tok": 2}, (4, 32)),
        ("llama4_text", {"attention_chunk_size": 8, "num_local_experts": 2}, (8, 8)),
    ],
)
def test_window_keeps_the_count_and_says_what_it_needs(model_type, settings, keys):
    counter = count_tokens(causal_model(model_type, **settings), 32)
    assert counter.flops - counter.flops_within_windows == sum(12 * 32 * 64 * (32 - seen) for seen in keys)
    assert counter.windows.found == set(keys) - {32}
    if model_type == "mistral":
        assert counter.flops == 6 * (2 * layer(32, ffn=3 * 64, kv=32) + 32 * 64 * 256)


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
@pytest.mark.parametrize("real", [slice(20), slice(12, None)])
def test_padding_is_no_window(kernel, real):
    mask = torch.zeros(1, 32, dtype=torch.long)
    mask[:, real] = 1
    counter = count_tokens(causal_model("llama", attn_implementation=kernel), 32, attention_mask=mask)
    assert counter.flops == counter.flops_within_windows


def test_long_mask_is_read_in_pieces():
    query, mask = torch.randn(1, 1, 2048, 8), torch.ones(2048, 2048).tril().triu(-99).log()
    counter = counted(None, lambda: F.scaled_dot_product_attention(query, query, query, mask), train=False)
    assert counter.flops_within_windows == 4 * math.prod(query.shape) * 100
