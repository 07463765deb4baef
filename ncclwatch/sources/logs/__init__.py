"""From a job's output to a `Job`: text, then lines, then facts, then ranks."""
