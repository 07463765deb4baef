"""The on-disk format, with its writers and readers side by side. See docs/trace-format.md."""
