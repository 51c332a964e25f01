"""The Triton kernels against their torch twins: on a GPU if there is one, else under Triton's interpreter."""

import pytest
import torch
from kernel_cases import ATTENTION, CHOICES, ROWS, check_attention, check_choice
from tiny import SMALL, left_pad, make_model, random_ids

from inf_llm import patch_hf
from inf_llm.kernels import backend, choice_triton, quantized, quantized_triton, spans_triton

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TRITON = backend._triton(DEVICE, 64)
CAPPED = (256, 1, 16, torch.bfloat16, dict(softcap=2.0))
IN_HALVES = [(torch.float16, (128, 4, 64, torch.float16, {})), (torch.bfloat16, CAPPED)]


@pytest.mark.parametrize(("dtype", "shape"), [(torch.float32, each) for each in ATTENTION] + IN_HALVES, ids=str)
@pytest.mark.parametrize("rows", ROWS, ids=["decoding", "ragged"])
def test_attention(dtype, shape, rows):
    check_attention(TRITON, DEVICE, dtype, *shape, rows)


@pytest.mark.parametrize(("dtype", "shape"), [(torch.float32, each) for each in CHOICES] + IN_HALVES, ids=str)
def test_choice(dtype, shape):
    check_choice(TRITON, DEVICE, dtype, *shape, shortlist=6, tokens=4, count=41)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.float32), (67, torch.float16)])
def test_products_with_integers(bits, tokens, dtype):
    torch.manual_seed(0)
    weight, x = quantized.pack(torch.randn(75, 200, device=DEVICE) / 9, bits), torch.randn(tokens, 200, device=DEVICE)
    actual, expected = quantized_triton.product(x.to(dtype), weight), quantized.product(x, weight)
    torch.testing.assert_close(actual.float(), expected, atol=1e-4 if dtype == torch.float32 else 0.02, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", dict(offload=True, max_cached_block=4)), ("gemma2", {}), ("gpt_oss", {}), ("deepseek_v3", {})],
)
def test_a_whole_model(family, settings, monkeypatch):
    launches = []
    for kernel in (spans_triton.attention_kernel, choice_triton.estimate_kernel, choice_triton.mass_kernel):
        monkeypatch.setattr(kernel, "pre_run_hooks", [lambda *_, kernel=kernel, **__: launches.append(kernel)])
    batch = {name: x.to(DEVICE) for name, x in left_pad([random_ids(78), random_ids(21, 1)]).items()}
    options = dict(max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True)
    results = []
    for fattn in (False, True):
        model = patch_hf(make_model(family, "eager").to(DEVICE), **SMALL, **settings, shortlist=4, fattn=fattn)
        results.append(model.generate(**batch, **options).logits)
        assert len(set(map(id, launches))) == 3 * fattn
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)
