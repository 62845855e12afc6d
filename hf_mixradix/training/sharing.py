"""The Trainer's checkpoints and uploads: nothing half-written is resumed, and nothing needed is left out."""

import shutil
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ..hub.card import CARD_FILE, is_generated, model_card, write_card
from ..models.names import NAMES_FILE
from ..models.saving import SHIM_FILE, edited_hub_card
from .checkpoints import check_checkpoint
from .evaluation import TopKEvaluation

SPEED_METRICS = ("runtime", "_per_second", "preparation_time")


class SafeSaving(TopKEvaluation):
    """Checks a checkpoint before resuming, and writes the model card."""

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # The state file marks a checkpoint as whole, so an earlier run's must go before its folder is rewritten.
        folder = Path(self._get_output_dir(trial)) / f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        if self.args.should_save:
            (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)
        self.accelerator.wait_for_everyone()
        super()._save_checkpoint(model, trial)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()  # The state file follows, and must follow every process's part.

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not self.is_fsdp_enabled:
            check_checkpoint(self.core, Path(resume_from_checkpoint), with_optimizer=not self.args.save_only_model)
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        results = {name.removeprefix("eval_"): value for name, value in logs.items() if name.startswith("eval_")}
        if results:
            numbers = {name: value for name, value in results.items() if isinstance(value, int | float)}
            self.core.results = {name: value for name, value in numbers.items() if not name.endswith(SPEED_METRICS)}
        super().log(logs, start_time)

    def create_model_card(self, *, model_name: str | None = None, **details: Any) -> None:  # type: ignore[override]
        """Write the card, unless the user has edited it here or on the Hub. Takes the stock method's keywords."""
        if not self.is_world_process_zero():
            return
        path = Path(self.args.output_dir or "") / CARD_FILE
        edited = self.hub_model_id and edited_hub_card(self.hub_model_id, self.args.hub_token, self.args.hub_revision)
        if edited and (not path.exists() or is_generated(path.read_text("utf-8", "replace"))):
            path.unlink(missing_ok=True)  # The upload then leaves the Hub's card as it is.
            return
        tags, dataset = (_listed(details.get(name)) for name in ("tags", "dataset"))
        renamed = {
            "language": "language",
            "license": "license",
            "finetuned_from": "base_model",
            "dataset_tags": "datasets",
        }
        metadata = {key: details[name] for name, key in renamed.items() if details.get(name)}
        name = self.hub_model_id or model_name or str(self.args.output_dir)
        write_card(path.parent, model_card(self.core, name, self.core.results, ", ".join(dataset), tags, **metadata))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        busy = self.push_in_progress is not None and not self.push_in_progress.is_done()
        if self.is_world_process_zero() and (self.args.hub_always_push or not busy):
            for source in (Path(checkpoint_folder) / name for name in (NAMES_FILE, SHIM_FILE)):
                if source.exists():
                    shutil.copy(source, str(self.args.output_dir))
            self.create_model_card()
        super()._push_from_checkpoint(checkpoint_folder)


def _listed(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []
