"""Record the commonest calls at the group's own methods, where their arguments are cheap to read.

Any call that a wrapper does not expect is left to the kernel.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from sys import _getframe
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import AllreduceOptions, ProcessGroup

from ncclwatch.capture import shortcuts, state
from ncclwatch.capture.dynamo import hidden_from_dynamo
from ncclwatch.capture.guard import safely, stop_recording
from ncclwatch.capture.shortcuts import launch
from ncclwatch.capture.signatures import Signature, signature_of

# By method: its operator, and its options. Torch 2.14 gave the last two new names.
METHODS = {
    "allreduce": ("allreduce_", "AllreduceOptions"),
    "broadcast": ("broadcast_", "BroadcastOptions"),
    "_allgather_base": ("_allgather_base_", "AllgatherOptions"),
    "_reduce_scatter_base": ("_reduce_scatter_base_", "ReduceScatterOptions"),
    "all_gather_single": ("_allgather_base_", "AllgatherOptions"),
    "reduce_scatter_single": ("_reduce_scatter_base_", "ReduceScatterOptions"),
}
has_torch_function = torch._C._has_torch_function_variadic
dispatch_modes = torch._C._len_torch_dispatch_stack


@contextmanager
def intercept_methods() -> Iterator[None]:
    wrappers = {
        name: _wrapper(name, signature_of(kernel), getattr(torch._C._distributed_c10d, options))
        for name, (kernel, options) in METHODS.items()
        # Behind someone else's wrapper, the kernel could not tell that a call is recorded.
        if type(vars(ProcessGroup).get(name)).__name__ == "instancemethod"
        and hasattr(AllreduceOptions, "asyncOp")  # torch 2.8
    }
    wrappers |= {"register_pre_hook": shortcuts.register_pre_hook} if shortcuts.register else {}
    originals = {name: vars(ProcessGroup)[name] for name in wrappers}
    for name, wrapper in wrappers.items():
        setattr(ProcessGroup, name, wrapper)
    yield
    shortcuts.usable.clear()
    for name, original in originals.items():
        setattr(ProcessGroup, name, original)


def _wrapper(name: str, signature: Signature, options_type: Any) -> Callable[..., Any]:
    original = getattr(ProcessGroup, name)
    in_place = signature.inputs == signature.outputs
    has_root, reduces = signature.peer is not None, signature.reduce_op is not None

    def issue(recorder: Any, caller: Any, group: Any, args: tuple[Any, ...]) -> Any:
        if not in_place and len(args) == 3:
            output, source, options = args
        elif in_place and len(args) == 2 and type(args[0]) is list and len(args[0]) == 1:
            (source,), options = args
            output = source
        else:
            return None
        if not (type(source) is Tensor is type(output) and type(options) is options_type):
            return None
        # A mode may trace the call and send nothing.
        if has_torch_function(source) or dispatch_modes() or source.is_sparse:
            return None
        numel = source.numel()
        return recorder.issue(
            signature,
            caller,
            group,
            "cpu" if source.is_cpu else "cuda" if source.is_cuda else None,
            source.dtype,
            numel,
            numel if in_place else output.numel(),
            options.rootRank if has_root else None,
            hash(options.reduceOp) if reduces else None,  # its number, and the quickest way to it
            not options.asyncOp,
        )

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        recorder, call = state.recorder, None
        if recorder is not None and type(self) is ProcessGroup and not kwargs:
            try:
                call = issue(recorder, _getframe().f_back, self, args)
            except Exception as error:
                stop_recording(error)
        if recorder is None or call is None:
            return original(self, *args, **kwargs)
        try:
            work = launch(original, self, args)
        except BaseException as error:
            safely(recorder.launch_failed, call, error)
            raise
        try:
            recorder.launched(call, work)
        except Exception as error:
            stop_recording(error)
        return work

    # pybind11 tells it from a subclass's override by its name and by `self`.
    method.__code__ = method.__code__.replace(co_name=name)
    method.__name__, method.__doc__ = name, original.__doc__
    return hidden_from_dynamo(method)
