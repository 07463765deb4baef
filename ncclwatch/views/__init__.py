"""Ways to show a `Verdict`. They hold no diagnosis of their own."""
