"""The CPU's matrix products against PyTorch's default."""

import pytest
import torch

from trimtab.models.kernels import cpu_linear


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("outputs", [256, 272, 250, 2048])
@pytest.mark.parametrize("rows", [(), (0,), (1, 1), (2, 5), (64,), (65,)], ids=str)
def test_a_product_with_few_rows_is_the_default_one(rows, outputs, is_transposed, monkeypatch):
    monkeypatch.setattr(cpu_linear, "_prefers_onednn", lambda: False)
    torch.manual_seed(0)
    weight = torch.randn(300, outputs).T if is_transposed else torch.randn(outputs, 300)
    states = torch.randn(*rows, 600)[..., ::2]
    found = cpu_linear.linear(states, weight)
    torch.testing.assert_close(found, states @ weight.T, atol=1e-4, rtol=1e-4)
    assert found.is_contiguous()
