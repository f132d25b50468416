"""Packed examples give what they give one by one, in the operator and in whole models."""

from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers
from chat_files import CHATS
from hub_models import EXPERTS, TEXT_MODEL

from distbench.config.compose import load_config
from distbench.data.chats import Example
from distbench.data.examples import Examples
from distbench.errors import BadInput
from distbench.measure.counting import OpCounter
from distbench.runtime import packed_attention as operator
from distbench.runtime.packed_attention import packed_attention
from distbench.transforms import packing
from distbench.transforms.attention import implementation_of, use_plain_attention
from distbench.transforms.transform import Site

BOUNDS = torch.tensor([0, 1, 9, 20, 37, 40, 40, 40], dtype=torch.int32)
LENGTHS = (7, 15, 3, 20, 9)


def heads(groups=2, values=8, **options):
    torch.manual_seed(0)
    shapes = ((4, 8), (groups, 8), (groups, values))
    options = {"dtype": torch.float64, "requires_grad": True} | options
    return [torch.randn(2, count, 20, width, **options) for count, width in shapes]


def written_out(query, key, value, window):
    query, key, value = (
        x.repeat_interleave(4 // x.shape[1], 1).transpose(0, 1).flatten(1, 2) for x in (query, key, value)
    )
    parts = []
    for start, end in pairwise(BOUNDS.tolist()):
        behind = torch.arange(end - start)[:, None] - torch.arange(end - start)
        scores = 0.3 * query[:, start:end] @ key[:, start:end].mT
        parts.append(
            scores.where((behind >= 0) & (behind < window), -torch.inf).softmax(-1) @ value[:, start:end]
        )
    return torch.cat(parts, 1).transpose(0, 1).unflatten(0, (2, 20))


@pytest.mark.parametrize("most_scores", [operator.MOST_SCORES, 100])
@pytest.mark.parametrize(("groups", "values", "window"), [(4, 8, None), (2, 8, None), (2, 8, 8), (1, 6, 3)])
def test_the_operator_and_its_gradients(monkeypatch, groups, values, window, most_scores):
    monkeypatch.setattr(operator, "MOST_SCORES", most_scores)
    inputs = heads(groups, values)
    found, wanted = packed_attention(*inputs, BOUNDS, window, 0.3), written_out(*inputs, window or 20)
    grad = torch.randn_like(wanted)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs, grad) for each in (found, wanted)))


def test_dropout_drops_the_same_in_backward():
    def attend(*inputs):
        torch.manual_seed(1)
        return packed_attention(*inputs, BOUNDS, dropout=0.5)

    inputs = heads()
    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)
    assert not torch.allclose(attend(*inputs), packed_attention(*inputs, BOUNDS))


def test_the_gpus_kernel_is_called_as_torch_declares_it():
    inputs = operator._by_token(*heads(values=4, dtype=torch.bfloat16, device="meta", requires_grad=False))
    options, bounds = operator._Options(20, 5, 0.3), BOUNDS.to("meta")
    output, sums = operator._attend("varlen", inputs, bounds, options)
    grads = operator._differentiate("varlen", inputs, (output, output, sums), bounds, options)
    assert [each.shape for each in (output, *grads)] == [(40, 4, 4), *(each.shape for each in inputs)]


def test_a_kernel_that_is_missing_or_wrong_is_not_trusted(monkeypatch):
    is_sound, attend = operator._varlen_is_sound.__wrapped__, operator._attend
    differentiate, asked = operator._differentiate, (torch.device("cpu"), torch.bfloat16, 4, 2, 8, 8)
    assert not is_sound(*asked)
    monkeypatch.setattr(operator, "_differentiate", lambda _, *rest: differentiate("flash", *rest))
    monkeypatch.setattr(operator, "_attend", lambda _, *rest: attend("flash", *rest))
    assert is_sound(*asked)

    def leaking(kernel, inputs, bounds, options):
        return attend("flash", inputs, bounds[[0, 3, 4]] if kernel == "varlen" else bounds, options)

    monkeypatch.setattr(operator, "_attend", leaking)
    assert not is_sound(*asked)


def model_of(model_type, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **TEXT_MODEL | {"use_cache": False} | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def laid_out(model, mode="pack"):
    """Transforms the model. Returns the transform, a batch, and the examples in it."""
    keys = ["model=llama", "size=tiny", f"data={CHATS}", f"packing={mode}"]
    transform = packing.choose(load_config(keys), Site(model, []))
    transform.apply(Site(model, []))
    tokens = [np.random.default_rng(n).integers(4, 200, n) for n in LENGTHS]
    examples = Examples("text", mode, 0, kept=[Example(each, np.arange(len(each)) > 0) for each in tokens])
    return transform, examples.batch(0, 0, 2 if mode == "pack" else 5, 32), list(map(torch.tensor, tokens))


LATENT = {"qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 8, "num_key_value_heads": 4}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("model_type", "settings", "dense"),
    [
        ("mistral", {"sliding_window": 6}, False),
        ("gpt2", {}, False),
        ("deepseek_v3", LATENT | {"q_lora_rank": 16, "kv_lora_rank": 16}, False),
        ("llama", {"attn_implementation": "eager"}, True),
        (
            "gemma2",
            {"sliding_window": 6, "attn_logit_softcapping": 1.0, "attn_implementation": "eager"},
            True,
        ),
        ("gpt_oss", LOCAL_EXPERTS | {"sliding_window": 6}, True),
        ("llama4_text", LOCAL_EXPERTS | {"attention_chunk_size": 6, "intermediate_size_mlp": 16}, True),
    ],
)
def test_a_model_gives_each_packed_example_its_own_logits(model_type, settings, dense):
    transform, batch, examples = laid_out(model := model_of(model_type, **settings))
    stock = model_of(model_type, **settings)
    wanted = torch.cat([stock(input_ids=example[None]).logits[0] for example in examples])
    counter = OpCounter(model)
    with counter.watch("forward"):
        found = model(**batch).logits[batch["example_ids"] > 0]
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    apart = any(kernel.startswith("packed") for kernel in counter.attention_kernels)
    assert (bool(transform.notes), apart) == (dense, not dense)


@pytest.mark.parametrize("mode", ["pad", "pack"])
def test_padding_has_no_part_in_a_routers_auxiliary_loss(mode):
    settings = EXPERTS | {"num_local_experts": 4, "output_router_logits": True}
    _, batch, examples = laid_out(model := model_of("mixtral", **settings), mode)
    rows = torch.nn.utils.rnn.pad_sequence(examples, batch_first=True)
    wanted = model_of("mixtral", **settings)(input_ids=rows, attention_mask=(rows > 0).long()).aux_loss
    masks = []
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, __, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    torch.testing.assert_close(model(**batch).aux_loss, wanted)
    assert [isinstance(mask, torch.Tensor) for mask in masks] == [False]


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("mamba", {}, "is a Conv1d"),
        ("rwkv", {}, "takes no position_ids"),
        ("minimax", LOCAL_EXPERTS, "linear_attention layers"),
        ("bloom", {}, "takes no position_ids"),
        ("roberta", {"is_decoder": True}, "positions do not count from 0"),
        ("openai-gpt", {}, "makes its attention mask by itself"),
    ],
)
def test_a_model_that_would_mix_examples_is_refused(model_type, settings, cause):
    model = model_of(model_type, **settings)
    with pytest.raises(BadInput, match=f"cannot keep the examples of .*{cause}.*use packing=pad"):
        model(**laid_out(model)[1])


def varlen_kernel(_module, query, key, value, mask, *, cu_seq_lens_q, max_length_q, scaling, **_):
    """Takes what transformers hands to flash attention."""
    assert mask is None and max_length_q == query.shape[2]
    return packed_attention(query, key, value, cu_seq_lens_q, scale=scaling), None


def test_a_flash_kernel_gets_the_boundaries_is_counted_and_is_kept_from_the_reference():
    transformers.AttentionInterface.register("a_flash_kernel", varlen_kernel)
    transformers.AttentionMaskInterface.register(
        "a_flash_kernel", transformers.masking_utils.flash_attention_mask
    )
    found = {}
    for name in ("sdpa", "a_flash_kernel"):
        model = model_of("llama")
        model.config._attn_implementation = name
        batch, counter = laid_out(model)[1], OpCounter(model)
        with counter.watch("forward"):
            loss = model(**batch).loss
        with counter.watch("backward"):
            loss.backward()
        found[implementation_of(model)] = loss.item(), *counter.flops_by_kind()
    assert found["a_flash_kernel"] == found["sdpa"]
    assert (
        found["sdpa"][2] == 2 * 3 * 4 * 2 * 32 * 32 * 64
    )  # layers, passes, two products, rows, pairs, width
    use_plain_attention(model)
    assert implementation_of(model) == "sdpa"
