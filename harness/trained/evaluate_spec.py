"""From the overrides of `harness evaluate` to checked configs, without torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from harness.config.compose import override_key, override_value
from harness.config.fields import Paths, as_list
from harness.data.config import DataConfig, TextConfig
from harness.data.images.config import ImageConfig
from harness.errors import UserError
from harness.io.run_folder import RunRecord
from harness.run.config import Config
from harness.run.plugins import PluginData
from harness.run.spec import load_recorded_job

_APPLY = (
    *("data.", "model.", "loss.", "loader", "collator", "parallel", "target", "seed", "autoload", "diag.watchdog."),
    *("train.device", "train.precision", "train.compile", "train.fast_paths", "train.timeout"),
    "adapter.warm_start",
)
_OF_ALL_DATA = ("data.cache_dir", "data.workers")
_OF_TRAINING_DATA = ("data.limit", "data.eval_fraction", "data.mix", "data.builtin", "data.max_examples")


@dataclass(frozen=True)
class EvaluationSpec:
    record: RunRecord
    config: Config  # with the run's own training data
    path: Paths | None  # the other data, if any
    reading: DataConfig  # how that is read

    @classmethod
    def checked(cls, record: RunRecord, overrides: Sequence[str]) -> "EvaluationSpec":
        if idle := [key for key in map(override_key, overrides) if not key.startswith(_APPLY)]:
            raise UserError(f"{idle[0]} does not apply to an evaluation. Drop it.")
        if "data" not in record.metadata:
            raise UserError(f"The run in {record.path} ended before it read its data, so it has trained nothing.")
        key = next((key for key in ("data.eval_path", "data.path") if override_value(key, overrides)), None)
        if key is None:
            config = load_recorded_job(record, overrides, trains=False).config
            return cls(record, config, None, config.data)

        def load(overrides: Sequence[str]) -> Config:
            return load_recorded_job(record, overrides, trains=False, checks_data=False).config

        if idle := [each for each in map(override_key, overrides) if each.startswith(_OF_TRAINING_DATA)]:
            raise UserError(f"{idle[0]} does not apply to {key}. To evaluate a sample, set data.eval_max_examples.")
        # Either key names what is evaluated. Beside data.eval_path, data.path says where the training data is now.
        others = [each for each in overrides if override_key(each) != key]
        named = next(each for each in reversed(overrides) if override_key(each) == key).partition("=")[2]
        kept = ("data.path", *_OF_ALL_DATA)
        config = load(
            [each for each in others if not override_key(each).startswith("data.") or override_key(each) in kept]
        )
        uncapped = [
            "++data.eval_max_examples=null",
            *["data.eval_loss_examples=null"] * isinstance(config.data, ImageConfig),
        ]
        if type(config.data) is TextConfig and not config.data.describe():  # keys such as data.fields need a path
            others.append(f"data.path={named}")
        reading = load([*uncapped, *others, f"++data.eval_path={named}"]).data
        if isinstance(reading, TextConfig):  # of the further sets, only those that are named now
            sets = reading.eval_sets.items()
            typed = [override_key(each).split(".")[:3] for each in others]
            reading = replace(
                reading, eval_sets={name: one for name, one in sets if ["data", "eval_sets", name] in typed}
            )
        for path in () if isinstance(reading, PluginData) else as_list(reading.eval_path):
            reading.check_path(key, path)
        if isinstance(reading, ImageConfig):
            _check_bank(reading)
        return cls(record, config, reading.eval_path, reading)


def _check_bank(data: ImageConfig) -> None:
    try:
        data.check_paths()
    except UserError as error:
        raise UserError(
            f"k-NN needs the training images too. Name them in data.path, and the others in data.eval_path. {error}"
        ) from error
