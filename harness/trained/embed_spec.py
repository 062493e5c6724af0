"""From the arguments of `harness embed` to a checked config, without torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness.config.compose import as_override, override_key, override_value
from harness.data.images.config import ImageConfig
from harness.data.images.crop_config import MultiCropConfig
from harness.errors import UserError
from harness.io.run_folder import RunRecord
from harness.run.config import Config
from harness.run.spec import load_recorded_job

_READING = (
    "path",
    "fields",
    "encoding",
    "window",
    "background",
    "max_pixels",
    "skip_broken",
    "check_up_to",
    "cache_dir",
)
_VIEW = ("global_size", "eval_crop", "interpolation", "workers")
_APPLY = (
    *(f"data.{key}" for key in _READING),
    *(f"collator.{key}" for key in _VIEW),
    *("train.device", "train.precision", "autoload"),
)
# These describe the run's own files, and so are reset for others.
_OF_ITS_FILES = ("data.fields.image", "data.fields.label", "data.fields.group", "data.encoding")


@dataclass(frozen=True)
class EmbeddingSpec:
    record: RunRecord
    config: Config
    data: ImageConfig
    crops: MultiCropConfig
    output: Path

    @classmethod
    def checked(cls, record: RunRecord, overrides: Sequence[str], output: Path) -> "EmbeddingSpec":
        if idle := [key for key in map(override_key, overrides) if not key.startswith(_APPLY)]:
            raise UserError(f"{idle[0]} does not apply to embedding. Drop it.")
        if record.settings["collator"]["_target_"] != "multicrop" or record.settings["data"]["_target_"] != "images":
            raise UserError(f"{record.path} did not train on images. Name a run of loss=ibot.")
        if (output := output.expanduser()).exists():
            raise UserError(f"{output} exists. Remove it, or name a new file.")
        if output.suffix != ".npz" or not output.parent.is_dir():
            raise UserError(f"--output {output} must end in .npz, and lie in a folder that exists.")
        reset = [f"{key}=null" for key in _OF_ITS_FILES] if override_value("data.path", overrides) else []
        if record.folder.export.is_dir():  # so that the model that the run began with need not be at hand
            reset.append(as_override("model.name", str(record.folder.export.absolute())))
        config = load_recorded_job(record, [*reset, *overrides], trains=False, checks_data=False).config
        data = replace(config.data.as_kind(ImageConfig), eval_path=None)
        data.check_paths()
        assert isinstance(config.collator, MultiCropConfig)
        return cls(record, config, data, config.collator, output)
