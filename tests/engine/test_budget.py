"""The token budget follows measured step time."""

from stretto.engine.budget import TokenBudget


def test_it_shrinks_when_steps_are_slow_and_recovers_when_they_are_fast():
    budget = TokenBudget(512)
    assert budget.tokens(streams=1) == 512
    budget.observe(512, 0.6)
    assert budget.tokens(streams=1) == 128
    budget.observe(128, 0.001)
    assert budget.tokens(streams=1) == 512


def test_a_prompt_alone_gets_the_largest_chunks():
    budget = TokenBudget(512)
    budget.observe(512, 60)
    assert budget.tokens(streams=0) == 512


def test_every_stream_and_some_prompt_fit_however_slow_the_model():
    budget = TokenBudget(512)
    budget.observe(512, 60)
    assert budget.tokens(streams=100) == 132
    assert budget.tokens(streams=500) == 512


def test_steps_bound_by_reading_the_weights_say_nothing_about_prompts():
    budget = TokenBudget(512)
    budget.observe(1, 0.1)
    budget.observe(64, 0)
    assert budget.tokens(streams=1) == 512
