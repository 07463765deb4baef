"""Intercept at the dispatcher, the one place that every caller passes, from Python or C++."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C._distributed_c10d import ProcessGroup, Work

from ncclwatch.capture import state
from ncclwatch.capture.dynamo import hidden_from_dynamo
from ncclwatch.capture.guard import safely, stop_recording
from ncclwatch.capture.journal import LiveCall
from ncclwatch.capture.recorder import Recorder
from ncclwatch.capture.signatures import Signature, signature_of, tensors_at

META = torch._C.DispatchKey.Meta
BELOW_US = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


@contextmanager
def intercept_collectives() -> Iterator[None]:
    library = torch.library.Library("c10d", "IMPL")
    for qualified_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified_name.partition("::")
        if namespace != "c10d" or "." in name:
            continue
        operator = getattr(torch.ops.c10d, name).default
        if any(argument.name == "process_group" for argument in operator._schema.arguments):
            kernel = _kernel(operator, signature_of(name))
            library.impl(name, kernel, "BackendSelect", with_keyset=True)
    yield
    library._destroy()


def _kernel(operator: Any, signature: Signature) -> Callable[..., Any]:
    redispatch = operator._handle.redispatch_boxed

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        recorder, call = state.recorder, None
        # Fake and meta tensors come through here too, though nothing is sent.
        if recorder is not None and not keyset.has(META):
            try:
                call = _issue(recorder, signature, args)
            except Exception as error:
                stop_recording(error)
        if recorder is None or call is None:
            return redispatch(keyset & BELOW_US, *args, **kwargs)
        try:
            result = redispatch(keyset & BELOW_US, *args, **kwargs)
        except BaseException as error:
            safely(recorder.launch_failed, call, error)
            raise
        try:
            if signature.returns_work:
                recorder.launched(call, Work.unbox(result[-1] if type(result) is tuple else result))
            else:
                recorder.returned_finished(call)
        except Exception as error:
            stop_recording(error)
        return result

    return hidden_from_dynamo(kernel)


def _issue(recorder: Recorder, signature: Signature, args: tuple[Any, ...]) -> LiveCall | None:
    inputs = tensors_at(args, signature.inputs)
    outputs = (
        inputs if signature.outputs == signature.inputs else tensors_at(args, signature.outputs)
    )
    # The reduce op cannot be read in torch 2.6 and older.
    read_op = signature.reduce_op is not None and getattr(args[signature.reduce_op], "op", None)
    # Trailing arguments that equal their defaults are left out.
    is_sync = (signature.async_op or len(args)) < len(args) and not args[signature.async_op or 0]
    return recorder.issue(
        signature,
        ProcessGroup.unbox(args[signature.group]),
        inputs,
        outputs,
        None if signature.peer is None else args[signature.peer],
        read_op() if read_op else None,
        is_sync,
        args,
    )
