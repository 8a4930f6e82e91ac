"""The 8-bit formats on torch tensors, against torch's own casts."""

import pytest
import torch

import closeranks as cr
from ranks import run_joined

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("role", ["weights", "gradients"])
def test_tensors_quantise_as_torch_casts_them(role, dtype):
    recipe = cr.formats.Recipe("hybrid")
    format, float8 = recipe.format(role), recipe.dtype(role)
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(70, 10, generator=generator).to(dtype).requires_grad_().T[::2]

    codes = cr.formats.encode(x, format)
    assert torch.equal(codes, x.to(float8).view(torch.uint8))
    assert torch.equal(cr.formats.decode(codes.view(float8), format, dtype), x.to(float8).to(dtype))

    q = recipe.quantize(x, role, "row")
    scales = (x.double().abs().amax(-1, keepdim=True) / recipe.target(role)).float()
    assert torch.equal(q.scales, scales)
    assert q.dequantize().dtype == dtype
    assert torch.equal(q.dequantize(), ((x.float() / scales).to(float8).float() * scales).to(dtype))


def test_hifloat8_is_kept_in_bytes():
    recipe = cr.formats.Recipe("hif8")
    q = recipe.quantize(torch.empty(0, 3), "weights", "mx")
    assert q.codes.dtype == recipe.dtype("weights") == torch.uint8
    assert q.dequantize().shape == (0, 3)


def test_tensors_are_gathered():
    def body(comm):
        x = torch.tensor([[7, -3.5]], dtype=torch.bfloat16) * 4**comm.rank
        return cr.quantize(x, "e4m3").all_gather(comm, dim=1).dequantize().tolist()

    assert run_joined(2, body) == [[[7, -3.5, 28, -14]]] * 2


def test_scales_may_have_torchs_e8m0_dtype():
    q = cr.quantize(torch.arange(80.0).view(2, 40), "e4m3", "mx")
    scales = q.scales.view(torch.float8_e8m0fnu)
    each = scales.float().repeat_interleave(32, 1)[:, :40]
    foreign = cr.formats.Quantized(q.codes, scales, "e4m3", "mx", "float32", 40)
    assert torch.equal(foreign.dequantize(), q.codes.view(torch.float8_e4m3fn).float() * each)
