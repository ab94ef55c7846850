"""Measures Stretto beside its peers. Run the modules from the repository root."""
