"""`stretto bench` on a model that it cannot time."""

from tests.cli.test_commands import stretto


def test_a_model_that_cannot_generate_is_refused_in_one_line(small_encoder):
    result = stretto("bench", small_encoder())
    assert result.returncode == 1
    assert "this model can only embed" in result.stderr and "Traceback" not in result.stderr
