"""Intercept at the dispatcher, the one place that every caller passes, from Python or C++."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from sys import _getframe
from types import FrameType
from typing import Any

import torch
from torch._C._distributed_c10d import ProcessGroup, Work

from ncclwatch.capture import state
from ncclwatch.capture.dynamo import hidden_from_dynamo
from ncclwatch.capture.guard import safely, stop_recording
from ncclwatch.capture.journal import LiveCall
from ncclwatch.capture.recorder import Recorder
from ncclwatch.capture.shortcuts import launch
from ncclwatch.capture.signatures import Signature, signature_of, splits_in, tensors_at

META = torch._C.DispatchKey.Meta
ALREADY_RECORDED = launch.__code__
BELOW_US = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
has_torch_function, numel = torch._C._has_torch_function, torch.Tensor.numel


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
        recorder, call, caller = state.recorder, None, _getframe().f_back
        is_new = caller is None or caller.f_code is not ALREADY_RECORDED
        # Fake and meta tensors come through here too, though nothing is sent.
        if recorder is not None and is_new and not keyset.has(META):
            try:
                call = _issue(recorder, signature, caller, args)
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


def _issue(
    recorder: Recorder, signature: Signature, caller: FrameType | None, args: tuple[Any, ...]
) -> LiveCall | None:
    inputs, outputs = tensors_at(args, signature.inputs), tensors_at(args, signature.outputs)
    if not (marked := inputs or outputs or tensors_at(args, signature.device_marker)):
        return None
    if has_torch_function(marked + outputs):
        with torch._C.DisableTorchFunction():  # a subclass or a mode must not see our questions
            measures = _measure(marked[0], inputs, outputs)
    else:
        measures = _measure(marked[0], inputs, outputs)
    # Trailing arguments that equal their defaults are left out.
    is_sync = (signature.async_op or len(args)) < len(args) and not args[signature.async_op or 0]
    return recorder.issue(
        signature,
        caller,
        ProcessGroup.unbox(args[signature.group]),
        *measures,
        None if signature.peer is None else args[signature.peer],
        None if signature.reduce_op is None else args[signature.reduce_op].op(),
        is_sync,
        0 if signature.tag is None else args[signature.tag],
        splits_in(args, signature) if signature.has_splits else None,
    )


def _measure(marker: Any, inputs: list[Any], outputs: list[Any]) -> tuple[str, Any, int, int]:
    device_type = "cpu" if marker.is_cpu else marker.device.type
    dtype = marker.dtype if inputs or outputs else None
    return device_type, dtype, sum(map(numel, inputs)), sum(map(numel, outputs))
