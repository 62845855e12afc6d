"""The fixture that the training tests share."""

import pytest

from tests.helpers import (
    save_backbone,
)


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return save_backbone(tmp_path_factory.mktemp("backbone"))
