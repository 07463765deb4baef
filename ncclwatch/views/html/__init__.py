"""The HTML report, and the fragments that a notebook shows."""
