"""Mean KL, against torch."""

import math

import numpy as np
import pytest
import torch

from benchmarks.divergence import mean_kl


def test_mean_kl_matches_torch() -> None:
    reference, other = 3 * torch.randn(2, 150, 301, generator=torch.Generator().manual_seed(0))
    expected = torch.distributions.kl_divergence(
        torch.distributions.Categorical(logits=reference.double()),
        torch.distributions.Categorical(logits=other.double()),
    )
    assert mean_kl(reference.numpy(), other.numpy()) == pytest.approx(expected.mean().item())


def test_a_shift_of_the_logits_costs_nothing() -> None:
    logits = np.random.default_rng(0).normal(size=(3, 17))
    assert mean_kl(logits, logits + 1000) == pytest.approx(0, abs=1e-12)


def test_a_token_that_the_reference_rules_out_adds_nothing() -> None:
    assert mean_kl([[0, -np.inf, -np.inf]], [[0, 0, -np.inf]]) == pytest.approx(math.log(2))


def test_a_nan_is_not_hidden() -> None:
    assert math.isnan(mean_kl([[0.0, 1.0]], [[0.0, np.nan]]))


def test_logits_of_different_shapes_are_refused() -> None:
    with pytest.raises(ValueError, match=r"\(2, 3\) and \(1, 3\)"):
        mean_kl(np.zeros((2, 3)), np.zeros((1, 3)))
