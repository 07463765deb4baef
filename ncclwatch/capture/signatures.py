"""Where a c10d operator keeps each argument. Schemas differ between releases, so go by name."""

from typing import Any

import torch

from ncclwatch.model.ops import OP_CODES, OPS, Role

# Torch 2.8 and older hide it from a kernel. Then no hook may record it, or two ranks that make one
# call through different hooks would seem to disagree.
SHOWS_REDUCE_OPS = any(
    schema.name == "op" and "c10d.ReduceOp" in str(schema)
    for schema in torch._C._jit_get_custom_class_schemas()
)


class Signature:
    def __init__(self, kernel: str, schema: Any) -> None:
        names = [argument.name for argument in schema.arguments]

        def position(*candidates: str) -> int | None:
            return next((names.index(name) for name in candidates if name in names), None)

        self.code = OP_CODES.get(kernel, 0)
        self.role = OPS[self.code].role
        self.is_collective = self.role is Role.COLLECTIVE
        self.group = names.index("process_group")
        self.inputs = position(
            "tensors", "input", "inputs", "input_tensor", "input_tensors", "input_list"
        )
        self.outputs = position(
            "tensors", "output", "outputs", "output_tensor", "output_tensors", "output_lists"
        )
        self.device_marker = position("tensor")  # a barrier's, which carries no data
        self.peer = position("root_rank", "dst", "src")
        self.tag = position("tag")
        self.reduce_op = position("reduce_op") if SHOWS_REDUCE_OPS else None
        self.input_splits = position("input_split_sizes")
        self.output_splits = position("output_split_sizes")
        self.has_splits = self.input_splits is not None or kernel == "alltoall_"
        self.async_op = position("async_op", "asyncOp")
        self.returns_work = bool(schema.returns)


def signature_of(kernel: str) -> Signature:
    return Signature(kernel, getattr(torch.ops.c10d, kernel).default._schema)


def tensors_at(args: tuple[Any, ...], position: int | None) -> list[Any]:
    """The argument as a flat list, be it a tensor, a list or a list of lists."""
    if position is None:
        return []
    value = args[position]
    if type(value) is not list:
        return [value]
    if value and type(value[0]) is list:
        return [tensor for inner in value for tensor in inner]
    return value


def splits_in(args: tuple[Any, ...], signature: Signature) -> list[list[int]]:
    """How an all-to-all divides its input and its output."""
    if signature.input_splits is not None and signature.output_splits is not None:
        return [args[signature.input_splits], args[signature.output_splits]]
    lists = (tensors_at(args, signature.inputs), tensors_at(args, signature.outputs))
    return [[tensor.numel() for tensor in tensors] for tensors in lists]
