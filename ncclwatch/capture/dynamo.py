"""Keep `torch.compile` out of our hooks, without the two seconds of importing Dynamo."""

from collections.abc import Callable
from typing import Any

from torch._C._dynamo import eval_frame


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo would trace the hook and its callees, and add graph breaks to the user's model."""
    if hasattr(eval_frame, "set_code_exec_strategy"):  # torch 2.7
        skip = eval_frame._FrameAction.SKIP
        strategy = eval_frame._FrameExecStrategy(skip, skip)
        eval_frame.set_code_exec_strategy(function.__code__, strategy)
        hidden = function
    else:

        def hidden(*args: Any, **kwargs: Any) -> Any:
            tracer = eval_frame.set_eval_frame(None)
            try:
                return function(*args, **kwargs)
            finally:
                eval_frame.set_eval_frame(tracer)

        eval_frame.skip_code(hidden.__code__)
    # This mark stops Dynamo from inlining it into a caller that it does trace.
    vars(hidden)["_torchdynamo_disable"] = True
    return hidden
