"""Random parallel programs, run on a model of Gloo or NCCL. It uses nothing from `diagnosis`."""
