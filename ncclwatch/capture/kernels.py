"""Intercept at the dispatcher, the one place that every caller passes, from Python or C++."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ncclwatch.capture import state
from ncclwatch.capture.dynamo import hidden_from_dynamo
from ncclwatch.capture.guard import safely
from ncclwatch.capture.signatures import Signature

META = torch._C.DispatchKey.Meta
BELOW_US = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


@contextmanager
def intercept_collectives() -> Iterator[None]:
    library = torch.library.Library("c10d", "IMPL")
    try:
        for qualified_name in torch._C._dispatch_get_all_op_names():
            namespace, _, name = qualified_name.partition("::")
            if namespace != "c10d" or "." in name:
                continue
            operator = getattr(torch.ops.c10d, name).default
            if any(argument.name == "process_group" for argument in operator._schema.arguments):
                kernel = _kernel(operator, Signature(name, operator._schema))
                library.impl(name, kernel, "BackendSelect", with_keyset=True)
        yield
    finally:
        library._destroy()


def _kernel(operator: Any, signature: Signature) -> Callable[..., Any]:
    redispatch = operator._handle.redispatch_boxed

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = state.recorder
        # Fake and meta tensors come through here too, though nothing is sent.
        real = recorder is not None and not keyset.has(META)
        call = safely(recorder.issue, signature, args) if recorder and real else None
        if recorder is None or call is None:
            return redispatch(keyset & BELOW_US, *args, **kwargs)
        try:
            result = redispatch(keyset & BELOW_US, *args, **kwargs)
        except BaseException as error:
            safely(recorder.launch_failed, call, error)
            raise
        safely(recorder.launched, call, signature, result)
        return result

    return hidden_from_dynamo(kernel)
