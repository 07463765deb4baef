"""The torch-free process that watches the ranks of one job on one node."""
