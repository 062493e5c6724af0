"""Parses overrides and composes configs with Hydra, and turns Hydra's errors into messages that name the fix."""

import itertools
import math
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import hydra
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import ConfigCompositionException, HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError, MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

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


class Composition(NamedTuple):
    """What one command line asks for."""

    jobs: list[tuple[list[str], Settings]]  # each job's overrides and config
    hydra: DictConfig  # Hydra's own section; reading a default folder from it imports torch
    swept_keys: list[str] | None  # None for a single run


@dataclass(frozen=True)
class Composer:
    """The fields are Hydra's flags of the same names."""

    config_name: str | None = None
    config_path: str | None = None
    config_dir: str | None = None

    def compose(self, overrides: Sequence[str]) -> Settings:
        """One job's config, resolved but not yet checked."""
        with self._hydra():
            return resolve(self._compose(_parse(overrides)))

    def compose_launch(self, overrides: Sequence[str], *, multirun: bool) -> Composition:
        with self._hydra():
            parsed = _parse(overrides)
            section = self._compose([each for each in parsed if not each.is_sweep_override()], with_hydra=True).hydra
            if not (multirun or section.mode == RunMode.MULTIRUN):
                return Composition([(list(overrides), resolve(self._compose(parsed)))], section, None)
            typed, params = {each.partition("=")[0] for each in overrides}, section.sweeper.get("params") or {}
            parsed = _parse([f"{key}={values}" for key, values in params.items() if key not in typed]) + parsed
            jobs = [(job, resolve(self._compose(_parse(job)))) for job in _grid(parsed)]
            return Composition(jobs, section, [each.key_or_group for each in parsed if each.is_sweep_override()])

    def hydra_section(self, overrides: Sequence[str]) -> DictConfig:
        with self._hydra():
            return self._compose(_parse(overrides), with_hydra=True).hydra

    def choices(self, group: str) -> list[str]:
        with self._hydra():
            return GlobalHydra.instance().config_loader().get_group_options(group)

    def absolute(self) -> "Composer":
        return replace(self, config_dir=self.config_dir and str(Path(self.config_dir).resolve()))

    def extend_import_path(self) -> None:
        """Make users' `_target_`s importable. They go last on the path, so that they hide no installed module."""
        own = [Path(self.config_dir).resolve(), Path(self.config_dir).resolve().parent] if self.config_dir else []
        sys.path += [folder for folder in map(str, [*own, Path.cwd()]) if folder not in sys.path]

    def _compose(self, overrides: Sequence[Override], *, with_hydra: bool = False) -> DictConfig:
        self._check_sweeper_params(overrides)
        name, lines = self.config_name or "config", [str(each.input_line) for each in overrides]
        try:
            return hydra.compose(name, lines, return_hydra_config=with_hydra)
        except ConfigCompositionException as error:
            if "Could not override" not in str(error) or "To append to your config" not in str(error):
                raise
            groups = GlobalHydra.instance().config_loader().get_group_options
            forced = [
                line if line.startswith(("+", "~", "hydra")) or groups(line.partition("=")[0]) else f"++{line}"
                for line in lines
            ]
            settings = resolve(hydra.compose(name, forced))
            raise UnknownOverrideError(f"The config does not compose: {error}".strip(), settings) from error

    def _check_sweeper_params(self, overrides: Sequence[Override]) -> None:
        """OmegaConf fails an internal assertion if keys are added to this section while it is null."""
        adding = [each for each in overrides if each.key_or_group.startswith(_SWEEPER_PARAMS) and each.value()]
        others = [each for each in overrides if each not in adding]
        if adding and OmegaConf.select(self._compose(others, with_hydra=True), _SWEEPER_PARAMS) is None:
            raise UserError(
                f"Hydra cannot apply {adding[0].input_line} to a section that is null. Set it in a config file "
                "instead, such as one under conf/experiment."
            )

    @contextmanager
    def _hydra(self) -> Iterator[None]:
        """A private Hydra instance, which leaves a running one as it was."""
        self.extend_import_path()
        running = GlobalHydra.instance().hydra
        GlobalHydra.instance().clear()
        try:
            root = _PACKAGE / self.config_path if self.config_path else CONF
            with hydra.initialize_config_dir(str(root), version_base=_HYDRA_VERSION):
                self._add_config_dir()
                yield
        except MissingConfigException as error:
            raise _unknown_choice(error) from error
        except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
            raise UserError(f"The config does not compose: {str(error) or error.__cause__}".strip()) from error
        finally:
            GlobalHydra.instance().hydra = running

    def _add_config_dir(self) -> None:
        if self.config_dir is None:
            return
        if not Path(self.config_dir).is_dir():
            raise UserError(f"--config-dir {self.config_dir} is not a folder.")
        loader: Any = GlobalHydra.instance().config_loader()
        folder = f"file://{Path(self.config_dir).resolve()}"
        loader.get_search_path().prepend("command-line", folder, SearchPathQuery(provider="schema"))
        loader.repository.initialize_sources(loader.get_search_path())  # it was made before this entry


def run_hydra(task: Callable[[DictConfig], float | None]) -> None:
    """Hand `sys.argv` to Hydra, which runs its callbacks, sweeper and launcher around `task`."""
    sys.argv[1:] = map(with_new_names_added, sys.argv[1:])
    hydra.main(config_path=str(CONF), config_name="config", version_base=_HYDRA_VERSION)(task)()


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


def resolve(composed: DictConfig) -> Settings:
    try:
        plain: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} has no default in this recipe. Set {error.full_key}=...") from error
    except InterpolationResolutionError as error:
        _, ours, message = str(error).partition("UserError raised while resolving interpolation: ")
        raise UserError(message.partition("\n")[0] if ours else f"The config does not resolve: {error}") from error
    return with_short_names(_with_nan_as_text(plain))


def override_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def override_value(key: str, overrides: Sequence[str]) -> Any:
    """The value in the last override of `key`, or None."""
    named = [each for each in overrides if each.lstrip("+").startswith(f"{key}=")]
    value = _parse(named[-1:])[0].value() if named else None
    return (
        OmegaConf.create({"_": value})._ if isinstance(value, str) and "\\${" in value else value
    )  # see `as_override`


def as_override(key: str, text: str) -> str:
    """Quoted where Hydra would read the text as a number, a list or a sweep, or could not read it."""
    if re.fullmatch(r"[\w./-]*/[\w./-]*", text, re.ASCII):
        return f"{key}={text}"
    literal = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)  # OmegaConf's escape of an interpolation
    return f"{key}={QuotedString(literal, Quote.single).with_quotes()}"


def resume_command(run: Path, *overrides: str) -> str:
    """The command that continues a run, for the user to paste."""
    folder = shown_path(run)
    return command_line("harness", "train", as_override("resume", "./auto" if folder == "auto" else folder), *overrides)


def with_new_names_added(override: str) -> str:
    """Hydra wants a `+` before a key that no file has, and no file can have a name that the user picks."""
    override = _SHORT_SOURCE.sub(r"\1.path=", override)  # or a later key of that source would replace the path
    return f"++{override}" if override.startswith(_NAMED_BY_THE_USER) else override


def _parse(overrides: Sequence[str]) -> list[Override]:
    instance = GlobalHydra.instance()
    parser, parsed = OverridesParser.create(instance.config_loader() if instance.is_initialized() else None), []
    for override in map(with_new_names_added, overrides):
        key, equals, value = override.partition("=")
        if not equals and not key.startswith("~"):
            raise UserError(f"'{override}' is not an override. Write key=value, with no space around the =.")
        try:
            parsed += parser.parse_overrides([override])
        except HydraException as error:
            raise UserError(
                f"Hydra cannot read {override}. Quote a value that holds brackets, =, ~ or accents twice: "
                f"{command_line(as_override(key, value))}"
            ) from error
    return parsed


def _grid(overrides: Sequence[Override]) -> list[list[str]]:
    """Each job's overrides. A continuous range, which only an adaptive sweeper can sample, is left out."""
    choices = [
        [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
        if override.is_sweep_override()
        else [str(override.input_line)]
        for override in overrides
        if not override.is_interval_sweep()
    ]
    return [list(job) for job in itertools.product(*choices)]


def _with_nan_as_text(node: Any) -> Any:
    """Hydra reads `diag.fault.kind=nan` as a number. No key takes that number, and it would never equal itself."""
    if isinstance(node, dict):
        return {key: _with_nan_as_text(value) for key, value in node.items()}
    return "nan" if isinstance(node, float) and math.isnan(node) else node


def _unknown_choice(error: MissingConfigException) -> UserError:
    group, _, choice = str(error.missing_cfg_file).rpartition("/")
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


_RESOLVERS: dict[str, Callable[..., Any]] = {"required": _required, "demo": _demo}
for _name, _resolver in _RESOLVERS.items():
    OmegaConf.register_new_resolver(_name, _resolver)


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
