"""Imports vLLM once, for the engines of test_vllm_families.py, which are all forked from a process that did so."""

import sys
from unittest.mock import MagicMock

from rlme.engines import vllm_engine

vllm_engine._keep_local()

import vllm.entrypoints.llm  # noqa: E402
import vllm.v1.worker.cpu_worker  # noqa: E402, F401
from vllm.model_executor.models import registry  # noqa: E402

# vLLM looks at each new architecture in yet another process, to keep CUDA out of its own.
registry._run_in_subprocess = lambda function: function()

# vLLM's files for vision models import torchvision, whose wheels do not load beside torch's CPU build.
# A model that is served for its language alone never calls it.
for submodule in ("", ".io", ".transforms", ".transforms.functional", ".transforms.v2", ".transforms.v2.functional"):
    sys.modules.setdefault(f"torchvision{submodule}", MagicMock())
