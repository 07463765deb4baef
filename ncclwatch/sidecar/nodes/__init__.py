"""One live verdict for a job on several nodes."""
