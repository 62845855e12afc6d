import os

import pytest
import torch
import transformers

os.environ["USE_HUB_KERNELS"] = "NO"  # On a GPU, Transformers would download them.


@pytest.fixture(autouse=True)
def _seeded():
    transformers.utils.logging.disable_progress_bar()
    torch.manual_seed(0)
