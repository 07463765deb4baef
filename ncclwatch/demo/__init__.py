"""Short training scripts with one fault each, which `ncclwatch demo` runs as real jobs."""
