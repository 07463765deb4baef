"""Faulty training scripts, which `ncclwatch demo` runs as real jobs."""
