import gc
import os

import pytest
import torch
import transformers

os.environ["USE_HUB_KERNELS"] = "NO"  # On a GPU, Transformers would download them.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(autouse=True)
def _seeded():
    transformers.utils.logging.disable_progress_bar()
    torch.manual_seed(0)


@pytest.fixture
def one_fold(monkeypatch):
    """Cross-fitting trains one model to measure with, and not eight."""
    monkeypatch.setattr("hf_mixradix.recipe.splitting.ENOUGH_MEASURED", 1)


@pytest.fixture(scope="session", autouse=True)
def _less_garbage_collection():
    """Exporting and compiling make many objects, so garbage collection would keep walking all that was imported."""
    gc.freeze()
    gc.set_threshold(50_000)
    yield
    gc.unfreeze()
