"""From torch 2.14, Python callers of the commonest collectives go around our kernel.

The kernel costs as much as all the recording does, because torch boxes every argument for it. So a
wrapper on the group's method records the call, and hides the kernel's dispatch key. Backends need
that key to make tensors, and the group's pre-hook shows it again just before they run. Any call
that a wrapper does not expect takes the kernel.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
usable: set[int] = set()  # those of them that have shown no reason to go the long way
register = getattr(ProcessGroup, "register_pre_hook", None)


def open_shortcut(group: Any) -> None:
    """Only for a new group: hooks must not change while a call is under way."""
    if register and type(group) is ProcessGroup and not getattr(threading, "_SHUTTING_DOWN", False):
        hooked[id(group)] = weakref.ref(group, partial(_forget, id(group)))
        register(group, HOOK_ID, SHOW)
        usable.add(id(group))


def close_shortcuts(only: Any = None) -> None:
    """A group that outlives Python would crash as it frees its hook."""
    for key in list(hooked) if only is None else hooked.keys() & {id(only)}:
        group = hooked[key]()
        _forget(key)
        if group is not None:
            group.unregister_pre_hook(HOOK_ID)


def _forget(key: int, *_: object) -> None:
    usable.discard(key)
    hooked.pop(key, None)


def register_pre_hook(self: Any, *args: Any, **kwargs: Any) -> Any:
    """The user's hook could run before ours, with the key still hidden."""
    usable.discard(id(self))
    return register and register(self, *args, **kwargs)


@contextmanager
def intercept_methods() -> Iterator[None]:
    wrappers = {
        name: _wrapper(name, signature_of(kernel), tensors)
        for name, (kernel, tensors) in METHODS.items()
        if register and name in vars(ProcessGroup)
    }
    wrappers |= {"register_pre_hook": register_pre_hook} if register else {}
    originals = {name: vars(ProcessGroup)[name] for name in wrappers}
    for name, wrapper in wrappers.items():
        setattr(ProcessGroup, name, wrapper)
    yield
    usable.clear()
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
        if recorder and id(self) in usable and len(args) == tensors + 1 and not kwargs:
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
            usable.discard(id(self))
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
