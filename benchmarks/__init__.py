"""Timings beside the fastest peers. Run them on a quiet machine, and compare within one run."""
