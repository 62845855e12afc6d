"""What the loaders of saved models and of stock checkpoints both take."""

from dataclasses import dataclass
from typing import Any

from ...hub.adapters import SavedAdapter
from ..keywords import Options


@dataclass
class LoadRequest:
    """The sorted arguments of one call of `from_pretrained`. A loader edits the dicts as it goes."""

    source: str
    """A folder or a Hub id."""
    saved_config: dict[str, Any]
    """Its parsed config.json."""
    settings: Options
    """The keywords for `MixedRadixConfig`."""
    hub: Options
    """Any of `HUB_OPTIONS`."""
    stock_args: tuple[Any, ...]
    stock_options: Options
    """The arguments for Transformers' own `from_pretrained`, including those of `hub`."""
    stock_adapter: SavedAdapter | None
    """An adapter that was trained on a stock model, to be merged into this checkpoint."""
