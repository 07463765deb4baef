"""Launch a call that is already recorded, so that our kernel does not record it again.

The kernel costs as much as all the recording does, because torch boxes every argument for it. From
torch 2.14 its dispatch key can be hidden: backends need that key to make tensors, and the group's
pre-hook shows it again just before they run.
"""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from itertools import repeat, starmap
from typing import Any

import torch
from torch._C._distributed_c10d import ProcessGroup

KEY = torch._C.DispatchKey.BackendSelect
HOOK_ID = -(1 << 62)  # from torch 2.16 hooks run in the order of their ids
set_hidden = torch._C._dispatch_tls_set_dispatch_key_excluded
is_hidden = torch._C._dispatch_tls_is_dispatch_key_excluded
# No bytecode may run while the key is hidden, or a signal handler could. So these are built of C.
HIDING = starmap(set_hidden, repeat((KEY, True)))
SHOW = partial(next, starmap(set_hidden, repeat((KEY, False))))

hooked: dict[int, "weakref.ref[Any]"] = {}  # the groups with our pre-hook, by id
usable: set[int] = set()  # those of them that have shown no reason to go the long way
register = getattr(ProcessGroup, "register_pre_hook", None)


def launch(method: Callable[..., Any], group: Any, args: tuple[Any, ...]) -> Any:
    """The kernel passes on any call that comes straight from this function."""
    if id(group) in usable:
        try:
            return next(zip(HIDING, starmap(method, ((group, *args),))))[1]  # noqa: B905
        except BaseException:
            if not is_hidden(KEY):
                raise
        finally:
            set_hidden(KEY, False)
        # It failed on the way to our hook, perhaps for want of the key. Nothing was sent.
        usable.discard(id(group))
    return method(group, *args)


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
