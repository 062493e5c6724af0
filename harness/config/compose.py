"""Parses overrides and composes configs with Hydra, and turns Hydra's errors into messages that name the fix."""

import itertools
import math
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import hydra
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import ConfigCompositionException, HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError, MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

from harness.config import launch_time
from harness.config.record import Settings
from harness.config.targets import with_short_names
from harness.errors import UserError, nearest
from harness.redaction import redact
from harness.terminal import command_line, shown_path

_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel, or a checkout
_HYDRA_VERSION = "1.3"
_PLAIN_TO_YAML = OmegaConf.to_yaml
_SWEEPER_PARAMS = "hydra.sweeper.params"
_NAMED_BY_THE_USER = ("data.mix.", "data.mix=", "data.eval_sets.", "data.eval_sets=")
_SHORT_SOURCE = re.compile(r"^(\+{0,2}data\.(?:mix|eval_sets)\.[\w-]+)=(?!\{)")
_DEMO: dict[str, Any] = {
    "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "data._target_": "text",
    "data.path": None,
    "data.mix": {},
    "data.builtin": "auto",
    "loss.warm_start": None,
}


class UnknownOverrideError(UserError):
    """An override names a key that no config file has. Hydra advises a `+`, which would hide a typo."""

    def __init__(self, message: str, settings: Settings) -> None:
        super().__init__(message)
        self.settings = settings  # with the key forced in, so that checking them names the nearest valid key


@dataclass(frozen=True)
class Composer:
    """The fields are Hydra's flags of the same names."""

    config_name: str | None = None
    config_path: str | None = None
    config_dir: str | None = None

    def compose(self, overrides: Sequence[str]) -> Settings:
        """One job's config, resolved but not yet checked."""
        loader = self.loader()
        return resolve(self.load(loader, parse(overrides, loader)))

    def choices(self, group: str) -> list[str]:
        return self.loader().get_group_options(group)

    def absolute(self) -> "Composer":
        return replace(self, config_dir=self.config_dir and str(Path(self.config_dir).resolve()))

    def extend_import_path(self) -> None:
        """Make users' `_target_`s importable. They go last on the path, so that they hide no installed module."""
        own = [Path(self.config_dir).resolve(), Path(self.config_dir).resolve().parent] if self.config_dir else []
        sys.path += [folder for folder in map(str, [*own, Path.cwd()]) if folder not in sys.path]

    def loader(self) -> ConfigLoader:
        """From a private Hydra instance, which leaves a running one as it was."""
        self.extend_import_path()
        if self.config_dir and not Path(self.config_dir).is_dir():
            raise UserError(f"--config-dir {self.config_dir} is not a folder.")
        running, root = GlobalHydra.instance().hydra, _PACKAGE / self.config_path if self.config_path else CONF
        GlobalHydra.instance().clear()
        try:
            with composition_errors(), hydra.initialize_config_dir(str(root), version_base=_HYDRA_VERSION):
                loader: Any = GlobalHydra.instance().config_loader()
        finally:
            GlobalHydra.instance().hydra = running
        launch_time.register_resolvers()
        if self.config_dir:
            folder = f"file://{Path(self.config_dir).resolve()}"
            loader.get_search_path().prepend("command-line", folder, SearchPathQuery(provider="schema"))
            loader.repository.initialize_sources(loader.get_search_path())  # it was made before this entry
        return loader

    def load(self, loader: ConfigLoader, overrides: Sequence[Override]) -> DictConfig:
        """With Hydra's own section, as in a single run."""
        adding = [each for each in overrides if each.key_or_group.startswith(_SWEEPER_PARAMS) and each.value()]
        others = [each for each in overrides if each not in adding]
        if adding and OmegaConf.select(self.load(loader, others), _SWEEPER_PARAMS) is None:
            raise UserError(  # OmegaConf would fail an internal assertion
                f"Hydra cannot apply {adding[0].input_line} to a section that is null. Set it in a config file "
                "instead, such as one under conf/experiment."
            )
        lines = [str(each.input_line) for each in overrides]
        with composition_errors():
            try:
                return self._load(loader, lines)
            except ConfigCompositionException as error:
                if "Could not override" not in str(error) or "To append to your config" not in str(error):
                    raise
                is_group = loader.get_group_options
                forced = [
                    line if line.startswith(("+", "~", "hydra")) or is_group(line.partition("=")[0]) else f"++{line}"
                    for line in lines
                ]
                settings = resolve(self._load(loader, forced))
                raise UnknownOverrideError(f"The config does not compose: {error}".strip(), settings) from error

    def _load(self, loader: ConfigLoader, lines: list[str]) -> DictConfig:
        try:
            # A merge resolves what it replaces, and the ranks' stamp would import torch before `autoload` is set.
            with launch_time.stamped_by(launch_time.own_stamp):
                config = loader.load_configuration(self.config_name or "config", lines, RunMode.RUN, from_shell=False)
        except KeyError as error:  # the only lookup that Hydra does not guard
            raise UserError(f"hydra.job.env_copy names {error}, which is not set. Set it, or drop it.") from error
        config.hydra.job.num = config.hydra.job.id = 0
        config.hydra.runtime.output_dir = "${absolute:${hydra.run.dir}}"
        return config


@contextmanager
def composition_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        raise _unknown_choice(error) from error
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} has no default in this recipe. Set {error.full_key}=...") from error
    except InterpolationResolutionError as error:
        _, ours, message = str(error).partition("UserError raised while resolving interpolation: ")
        raise UserError(message.partition("\n")[0] if ours else f"The config does not resolve: {error}") from error
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
        raise UserError(f"The config does not compose: {str(error) or error.__cause__}".strip()) from error


def print_with_hydra() -> None:
    """Hand `sys.argv` to Hydra, for a flag that only prints, such as --help or --cfg."""
    sys.argv[1:] = map(with_new_names_added, sys.argv[1:])
    hydra.main(config_path=str(CONF), config_name="config", version_base=_HYDRA_VERSION)(lambda _: None)()


def redact_hydras_files() -> None:
    """Hydra saves `multirun.yaml` and `.hydra/` through `OmegaConf.to_yaml`, and has no hook before or after that."""
    OmegaConf.to_yaml = staticmethod(_to_yaml)  # type: ignore[method-assign]


def _to_yaml(cfg: Any, *, resolve: bool = False, sort_keys: bool = False) -> str:
    frames = traceback.walk_stack(sys._getframe(1))
    caller = next(
        name for frame, _ in frames if not (name := frame.f_globals.get("__name__", "")).startswith("omegaconf.")
    )
    if caller.startswith(("hydra.", "hydra_plugins.")):  # a user's own code gets what it asked for
        cfg = redact(OmegaConf.to_container(cfg, resolve=resolve, enum_to_str=True))
    return _PLAIN_TO_YAML(cfg, resolve=resolve, sort_keys=sort_keys)


def resolve(composed: DictConfig, only: str | None = None) -> Settings:
    """All but Hydra's own section, or `only` one key at the top."""
    with interpolating(composed):
        values = {key: composed[key] for key in composed if key != "hydra" and only in (None, key)}
        plain = {
            key: OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
            if OmegaConf.is_config(value)
            else value
            for key, value in values.items()
        }
    return with_short_names(_with_nan_as_text(plain))


@contextmanager
def interpolating(composed: DictConfig) -> Iterator[None]:
    """Has `${hydra:...}` read this config's section, though its job has not started."""
    instance = HydraConfig.instance()
    running, instance.cfg = instance.cfg, composed if "hydra" in composed else instance.cfg  # type: ignore[assignment]
    try:
        with composition_errors():
            yield
    finally:
        instance.cfg = running


def override_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def override_value(key: str, overrides: Sequence[str]) -> Any:
    """The value in the last override of `key`, or None."""
    named = [each for each in overrides if each.lstrip("+").startswith(f"{key}=")]
    value = parse(named[-1:])[0].value() if named else None
    is_escaped = isinstance(value, str) and "\\${" in value  # by `as_override`
    return OmegaConf.create({"_": value})._ if is_escaped else value


def as_override(key: str, text: str) -> str:
    """Quoted where Hydra would read the text as a number, a list or a sweep, or could not read it."""
    if re.fullmatch(r"[\w./-]*/[\w./-]*", text, re.ASCII):
        return f"{key}={text}"
    return f"{key}={QuotedString(escaped(text), Quote.single).with_quotes()}"


def escaped(text: str) -> str:
    """So that OmegaConf finds no interpolation in it."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def resume_command(run: Path, *overrides: str) -> str:
    """The command that continues a run, for the user to paste."""
    folder = shown_path(run)
    return command_line("harness", "train", as_override("resume", "./auto" if folder == "auto" else folder), *overrides)


def with_new_names_added(override: str) -> str:
    """Hydra wants a `+` before a key that no file has, and no file can have a name that the user picks."""
    override = _SHORT_SOURCE.sub(r"\1.path=", override)  # or a later key of that source would replace the path
    return f"++{override}" if override.startswith(_NAMED_BY_THE_USER) else override


def parse(overrides: Sequence[str], loader: ConfigLoader | None = None) -> list[Override]:
    """`loader` expands `glob(...)`."""
    parser, parsed = OverridesParser.create(loader), []
    _refuse_expanded_braces(overrides)
    for override in map(with_new_names_added, overrides):
        key, equals, value = override.partition("=")
        if not equals and not key.startswith("~"):
            raise UserError(f"'{override}' is not an override. Write key=value, with no space around the =.")
        try:
            parsed += parser.parse_overrides([override])
        except HydraException as error:
            raise UserError(
                f"Hydra cannot read {override}. Quote a value that holds brackets, braces, =, ~ or accents twice: "
                f"{command_line(as_override(key, value))}"
            ) from error
    return parsed


def _refuse_expanded_braces(overrides: Sequence[str]) -> None:
    """Tables also hold text, for which a second value has always replaced the first. So it takes three of those."""
    for key, run in itertools.groupby(overrides, lambda each: each.partition("=")[0]):
        suffixes = [each.rpartition(".")[2] for each in set(run)]
        if suffixes.count("tar") > 1 or suffixes.count("parquet") + suffixes.count("arrow") > 2:
            raise UserError(
                f"{key} is given for several shards, of which only the last would be read. If the shell has expanded "
                f"a brace pattern, quote it twice: \"{key}='train-{{000..146}}.{suffixes[0]}'\""
            )


def _with_nan_as_text(node: Any) -> Any:
    """Hydra reads `diag.fault.kind=nan` as a number. No key takes that number, and it would never equal itself."""
    if isinstance(node, dict):
        return {key: _with_nan_as_text(value) for key, value in node.items()}
    return "nan" if isinstance(node, float) and math.isnan(node) else node


def _unknown_choice(error: MissingConfigException) -> UserError:
    group, _, choice = str(error.missing_cfg_file).rpartition("/")
    if (group, choice) == ("hydra/sweeper", "optuna"):
        return UserError("hydra/sweeper=optuna is not installed. search=optuna does the same, also under torchrun.")
    if group == "hydra/launcher" and choice in ("submitit_local", "submitit_slurm"):
        return UserError(f"{group}={choice} needs an extra package: pip install hydra-submitit-launcher")
    if not (group and error.options):
        return UserError(str(error).partition("\n")[0])
    return UserError(
        f"{group}={choice} does not exist. Did you mean {group}={nearest(choice, error.options)}? "
        f"The choices are {', '.join(error.options)}."
    )


def _required(what: str, *, _node_: Any) -> NoReturn:
    """`${required:'...'}` in a recipe. OmegaConf's own `???` cannot replace a default that is merged before it."""
    key = _node_._get_full_key(None)
    raise UserError(f"{key} has no default in this recipe. Set {key} to {what}.")


def _demo(for_demo: Any, otherwise: Any, *, _root_: DictConfig) -> Any:
    """`${demo:A,B}` is A in a draft's first run, from scratch for the default model and data, and B in any other."""
    is_draft = "regenerate" in list(_root_.get("loss") or ())  # among the keys, since its value is one of these
    is_demo = is_draft and all(OmegaConf.select(_root_, key) == value for key, value in _DEMO.items())
    # A recipe's data.path is an interpolation, which an estimate leaves null.
    return for_demo if is_demo and not OmegaConf.is_interpolation(_root_.data, "path") else otherwise


_RESOLVERS: dict[str, Callable[..., Any]] = {
    "required": _required,
    "demo": _demo,
    "absolute": lambda *parts: os.path.abspath(Path(*map(str, parts))),  # noqa: PTH100 (it also removes `..`)
}
for _name, _resolver in _RESOLVERS.items():
    OmegaConf.register_new_resolver(_name, _resolver)
launch_time.register_resolvers()


def without_required_keys() -> AbstractContextManager[None]:
    """For a command that reads no data. What a recipe requires is then null."""
    return _with_resolver("required", lambda _: None)


def without_demo() -> AbstractContextManager[None]:
    """The defaults of any run but a first one."""
    return _with_resolver("demo", lambda _, otherwise: otherwise)


@contextmanager
def _with_resolver(name: str, resolver: Callable[..., Any]) -> Iterator[None]:
    OmegaConf.register_new_resolver(name, resolver, replace=True)
    try:
        yield
    finally:
        OmegaConf.register_new_resolver(name, _RESOLVERS[name], replace=True)
