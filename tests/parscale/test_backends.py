"""Gated prefixes under other attention back ends than `sdpa` and `eager`.

The stand-in replaces only flash attention's two CUDA kernels. All of transformers' code around them runs as on a GPU.
"""

from itertools import pairwise

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, create_mask
from torch.testing import assert_close
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM
from transformers import modeling_flash_attention_utils as flash
from transformers.integrations.flash_attention import flash_attention_forward
from transformers.masking_utils import flash_attention_mask
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from tests import tiny
from tests.parscale.models import CROSS, all_families, left_padded, scrambled, tokens
from trl_ext import convert_to_parscale
from trl_ext.parscale.replication import for_each_stream

STAND_IN = "flash_stand_in"
CLOSE = {"atol": 2e-5, "rtol": 1e-4}
DOCUMENTS = [[2, 3, 4], [5, 6, 7, 8], [9, 10], [11, 12, 13]]


def kernel(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1)):
    """(rows, length, heads, d). The last query lines up with the last key."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    back = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - torch.arange(k.shape[1])
    hidden = (back < 0) & causal | (back > window_size[0]) & (window_size[0] >= 0)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * softmax_scale
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v)


def varlen_kernel(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal, window_size=(-1, -1)
):
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert (cu_seqlens_q[-1], cu_seqlens_k[-1]) == (len(q), len(k))
    assert max_seqlen_q >= cu_seqlens_q.diff().max() and max_seqlen_k >= cu_seqlens_k.diff().max()
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    options = softmax_scale, causal, window_size
    return torch.cat([kernel(q[None, a:b], k[None, c:d], v[None, c:d], *options)[0] for (a, b), (c, d) in spans])


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    def load(name, *args, **kwargs):
        assert name == STAND_IN
        return kernel, varlen_kernel, None, flash._pad_input, flash._unpad_input

    monkeypatch.setattr(flash, "_lazy_imports", load)
    monkeypatch.setattr(flash, "_loaded_implementation", None)
    monkeypatch.setitem(AttentionInterface._global_mapping, STAND_IN, flash_attention_forward)
    monkeypatch.setitem(AttentionMaskInterface._global_mapping, STAND_IN, flash_attention_mask)


def pair(family="llama", **fields):
    return [scrambled(family, backend, parscale_prefix_gate=True, **CROSS | fields) for backend in (STAND_IN, "sdpa")]


def gradient(logits, model):
    return torch.autograd.grad(logits.square().mean(), model.parameters())


@all_families
@pytest.mark.parametrize("pads", [0, 3])
def test_logits_and_gradients_are_those_of_sdpa(family, pads):
    window = {} if family == "llama" else {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
    models, inputs = pair(family, **window), left_padded(tokens(), pads)
    logits = [model(**inputs).logits[inputs["attention_mask"].bool()] for model in models]
    assert_close(*logits, **CLOSE)
    assert_close(*map(gradient, logits, models), **CLOSE)


@pytest.mark.parametrize("padding_free", [True, False], ids=["one row", "two rows"])
@pytest.mark.parametrize("with_boundaries", [True, False], ids=["from the collator", "from the positions"])
def test_packed_documents_are_read_as_if_alone(padding_free, with_boundaries):
    model, reference = pair()
    rows = [{"input_ids": a + b, "seq_lengths": [len(a), len(b)]} for a, b in (DOCUMENTS[:2], DOCUMENTS[2:])]
    batch = DataCollatorForLanguageModeling(tiny.PAD, padding_free=padding_free, pad_to_multiple_of=8)(rows)
    inputs = batch if with_boundaries else {name: batch[name] for name in ("input_ids", "position_ids")}
    packed = model(**inputs, use_cache=False).logits[batch["input_ids"] != tiny.PAD]
    alone = torch.cat([reference(torch.tensor([document])).logits[0] for document in DOCUMENTS])
    assert_close(packed, alone, **CLOSE)
    assert_close(gradient(packed, model), gradient(alone, reference), **CLOSE)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_generation_is_that_of_sdpa(options):
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False, **options}
    assert_close(*(model.generate(**left_padded(tokens()), **options) for model in pair()))


def test_a_conversion_keeps_the_back_end_of_its_base(tmp_path):
    base = tiny.causal_lm()
    base.set_attn_implementation(STAND_IN)
    convert_to_parscale(base, parscale_n=2).save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation=STAND_IN)
    for model in (convert_to_parscale(base, parscale_n=2), loaded):
        assert model.config._attn_implementation == STAND_IN
        assert_close(model(tokens()).logits, base(tokens()).logits, **CLOSE)


def test_a_mask_of_flex_attention_is_repeated_for_each_stream():
    first_real = torch.tensor([2, 0])
    mask = create_block_mask(lambda row, head, q, k: (k <= q) & (k >= first_real[row]), 2, None, 4, 4, "cpu")
    dense = create_mask(mask.mask_mod, 2, 1, 4, 4, "cpu")
    repeated = for_each_stream(mask, batch_size=2, num_streams=3)
    assert repeated.shape == (6, 1, 4, 4)
    assert_close(create_mask(repeated.mask_mod, 6, 1, 4, 4, "cpu"), dense.repeat(3, 1, 1, 1))


@pytest.mark.parametrize(
    "backend, gate, message",
    [
        ("flash_attention_2", False, "needs gated prefixes.*'sdpa' or 'eager'"),
        ("flex_attention", False, "needs gated prefixes"),
        ("paged|eager", True, "cannot run"),
        ("trl_ext_parscale", True, "cannot run"),
    ],
)
def test_back_ends_that_would_go_wrong_are_refused(backend, gate, message):
    model = scrambled(parscale_prefix_gate=gate)
    with pytest.raises(ValueError, match=message):
        model.set_attn_implementation(backend)
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_config(model.config, attn_implementation=backend)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["flash_attention_2", "flex_attention"])
def test_real_kernels_on_a_gpu(backend):
    if backend == "flash_attention_2":
        pytest.importorskip("flash_attn")
    model = scrambled(parscale_prefix_gate=True, head_dim=16).to("cuda", torch.bfloat16)
    inputs = {"input_ids": tokens(rows=1).cuda(), "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]]).cuda()}
    expected = model(**inputs, use_cache=False).logits
    model.set_attn_implementation(backend)
    assert_close(model(**inputs, use_cache=False).logits, expected, atol=0.1, rtol=0.05)
