"""Pure functions from a `Job` to a `Verdict`."""
