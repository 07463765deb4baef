"""From torch 2.14, Python callers of the commonest collectives go around our kernel.

The kernel costs three times what recording does, because torch boxes every argument for it. So a
wrapper on the group's method records the call, and hides the kernel's dispatch key. Backends need
that key to make tensors, and the group's pre-hook shows it again just before they run. Any call
that a wrapper does not expect takes the kernel.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import repeat, starmap
from typing import Any

import torch
from torch._C._distributed_c10d import ProcessGroup

from ncclwatch.capture import state
from ncclwatch.capture.dynamo import hidden_from_dynamo
from ncclwatch.capture.guard import safely, stop_recording
from ncclwatch.capture.signatures import Signature, signature_of

# By method: its operator, and how many arguments come before its options.
METHODS = {
    "allreduce": ("allreduce_", 1),
    "broadcast": ("broadcast_", 1),
    "all_gather_single": ("_allgather_base_", 2),
    "reduce_scatter_single": ("_reduce_scatter_base_", 2),
}
KEY = torch._C.DispatchKey.BackendSelect
HOOK_ID = -(1 << 62)  # from torch 2.16 hooks run in the order of their ids
set_hidden = torch._C._dispatch_tls_set_dispatch_key_excluded
is_hidden = torch._C._dispatch_tls_is_dispatch_key_excluded
has_torch_function = torch._C._has_torch_function_unary
dispatch_modes = torch._C._len_torch_dispatch_stack
# No bytecode may run while the key is hidden, or a signal handler could. So these are built of C.
HIDING = starmap(set_hidden, repeat((KEY, True)))
SHOW = partial(next, starmap(set_hidden, repeat((KEY, False))))

hooked: dict[int, "weakref.ref[Any]"] = {}  # the groups with our pre-hook, by id


def open_shortcut(group: Any) -> None:
    """Only for a new group: hooks must not change while a call is under way."""
    if type(group) is ProcessGroup and hasattr(group, "register_pre_hook"):
        group.register_pre_hook(HOOK_ID, SHOW)
        hooked[id(group)] = weakref.ref(group, partial(hooked.pop, id(group)))


def close_shortcuts() -> None:
    """A group that outlives Python could not free its hook."""
    while hooked:
        if (group := hooked.popitem()[1]()) is not None:
            with suppress(RuntimeError):
                group.unregister_pre_hook(HOOK_ID)


@contextmanager
def intercept_methods() -> Iterator[None]:
    names = METHODS if hasattr(ProcessGroup, "register_pre_hook") else {}
    originals = {name: vars(ProcessGroup)[name] for name in names if name in vars(ProcessGroup)}
    for name in originals:
        setattr(
            ProcessGroup, name, _wrapper(name, signature_of(METHODS[name][0]), METHODS[name][1])
        )
    try:
        yield
    finally:
        for name, original in originals.items():
            setattr(ProcessGroup, name, original)


def _wrapper(name: str, signature: Signature, tensors: int) -> Callable[..., Any]:
    original, has_root = getattr(ProcessGroup, name), signature.peer is not None
    reduces = signature.reduce_op is not None

    def issue(recorder: Any, group: Any, args: tuple[Any, ...]) -> Any:
        options = args[tensors]
        outputs, inputs = (args[0], args[0]) if tensors == 1 else ([args[0]], [args[1]])
        is_usual = type(inputs) is list and len(inputs) == 1 and hasattr(options, "asyncOp")
        if not (is_usual and _is_plain(inputs[0]) and (outputs is inputs or _is_plain(outputs[0]))):
            return None
        root = options.rootRank if has_root else None
        reduce_op = options.reduceOp.op.value if reduces else None
        return recorder.issue(
            signature, group, inputs, outputs, root, reduce_op, not options.asyncOp
        )

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        recorder, call = state.recorder, None
        if recorder and id(self) in hooked and len(args) == tensors + 1 and not kwargs:
            try:
                call = None if dispatch_modes() else issue(recorder, self, args)
            except Exception as error:
                stop_recording(error)
        if recorder is None or call is None:
            return original(self, *args, **kwargs)
        try:
            _, work = next(zip(HIDING, starmap(original, ((self, *args),))))  # noqa: B905
        except BaseException as error:
            if not is_hidden(KEY):
                safely(recorder.launch_failed, call, error)
                raise
            # It failed on the way to our hook, perhaps for want of the key. Nothing was sent.
            set_hidden(KEY, False)
            hooked.pop(id(self), None)
            safely(recorder.withdraw, call)
        else:
            set_hidden(KEY, False)
            safely(recorder.launched, call, work)
            return work
        return original(self, *args)

    # pybind11 tells it from a subclass's override by its name and by `self`.
    method.__code__ = method.__code__.replace(co_name=name)
    method.__name__, method.__doc__ = name, original.__doc__
    return hidden_from_dynamo(method)


def _is_plain(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or has_torch_function(tensor):
        return False
    return bool((tensor.is_cuda or tensor.is_cpu) and not tensor.is_sparse)
