"""`ncclwatch run` puts this folder on PYTHONPATH, so every Python of the job runs this file.

It may run under any Python, and it loads nothing of ncclwatch until the process imports torch.
"""

import os
import sys
from importlib.machinery import SourceFileLoader

HERE = os.path.dirname(os.path.abspath(__file__))
PACKAGE = os.path.dirname(HERE)


def _enable() -> None:
    from importlib.util import find_spec, module_from_spec, spec_from_file_location

    try:
        # The job may run in another environment, whose own packages must stay as they are.
        if "ncclwatch" not in sys.modules and find_spec("ncclwatch") is None:
            spec = spec_from_file_location("ncclwatch", os.path.join(PACKAGE, "__init__.py"))
            assert spec is not None and spec.loader is not None
            sys.modules["ncclwatch"] = module_from_spec(spec)
            spec.loader.exec_module(sys.modules["ncclwatch"])
        from ncclwatch.capture import switch

        switch.enable_until_the_script_does()
    except Exception as error:
        sys.stderr.write(f"ncclwatch: cannot watch this Python, and the job runs on: {error!r}\n")


def _watch_for_torch() -> None:
    module, path = type(sys)("import_watch"), os.path.join(PACKAGE, "capture", "import_watch.py")
    SourceFileLoader(module.__name__, path).exec_module(module)
    sys.meta_path.insert(0, module.ImportWatch("torch", _enable))


def _run_the_users_own() -> None:
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


sys.path[:] = [folder for folder in sys.path if folder != HERE]
_watch_for_torch()
_run_the_users_own()
