import pytest
import torch
import transformers


@pytest.fixture(autouse=True)
def _seeded():
    transformers.utils.logging.disable_progress_bar()
    torch.manual_seed(0)
