"""For `test_disk_cache.py`: REPOSITORY [DAMAGE:SUFFIX ...]. Each start is a fork that has yet to load the engine."""

import json
import os
import sys
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1]))

from diffusion_lfm.engine import disk_cache
from diffusion_lfm.engine.backends.native import build
from diffusion_lfm.engine.model import backbone
from helpers import PROMPT, load, run
from test_disk_cache import DAMAGES


def start(repository):
    with patch.object(backbone, "MIN_CACHED_PARAMETERS", 0), patch.object(build, "_run", wraps=build._run) as compiler:
        output = run(load(repository))
    assert output.stats["path"] == "compiled"
    print(json.dumps([output.sequences[0, len(PROMPT) :].tolist(), compiler.call_count]), flush=True)


for harm in [None, *sys.argv[2:]]:
    if harm:
        name, suffix = harm.split(":")
        (file,) = disk_cache.folder().glob(f"kernels-*{suffix}")
        DAMAGES[name](file)
    if not os.fork():
        start(sys.argv[1])
        os._exit(0)
    assert os.wait()[1] == 0, harm
