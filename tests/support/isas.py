"""What tests must know about the instruction sets' arithmetic."""

from stretto.backends.native.device import choose_isa

# With bfloat16 weights, these round the inputs to bfloat16 too.
ROUNDING_ISAS = ("avx512_bf16", "amx")


def keep_inputs_in_float32(monkeypatch):
    """For a comparison with an oracle that computes in float32."""
    if choose_isa() in ROUNDING_ISAS:
        monkeypatch.setenv("STRETTO_ISA", "avx512_vnni")
