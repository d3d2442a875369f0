"""What a process has used so far. This module imports nothing heavy, so a new process can measure its imports."""

import importlib
import re
import sys
from pathlib import Path


def peak_bytes() -> int:
    """Return this process's largest resident size so far. On Linux, getrusage would start from its parent's."""
    if sys.platform == "linux":
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    if sys.platform == "win32":  # It has no getrusage. accelerate depends on psutil.
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def import_libraries() -> None:
    """Import what every user of transformers pays for. transformers imports a class when it is first named."""
    importlib.import_module("torch")
    for name in ("AutoModelForCausalLM", "AutoTokenizer", "PreTrainedModel"):
        getattr(importlib.import_module("transformers"), name)
