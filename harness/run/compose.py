"""From overrides to a checked config, without torch, and with Hydra's errors put in plain words."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from hydra import compose, initialize_config_dir
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import ConfigCompositionException, HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError, MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

from harness.errors import UserError, nearest
from harness.run.config import Config
from harness.run.overrides import as_typed, expand_sweep, parsed
from harness.run.settings import Plain
from harness.schema import parse

_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel, or a checkout
HYDRA_VERSION = "1.3"


@dataclass(frozen=True)
class Composer:
    """The fields are Hydra's flags of the same names."""

    config_name: str | None = None
    config_path: str | None = None
    config_dir: str | None = None

    def anchored(self) -> "Composer":
        return replace(self, config_dir=self.config_dir and str(Path(self.config_dir).resolve()))

    def jobs(self, overrides: Sequence[str], *, sweep: bool) -> list[Plain]:
        with self._hydra():
            each = expand_sweep(overrides) if sweep else [list(overrides)]
        return [self.compose(job) for job in each]

    def compose(self, overrides: Sequence[str]) -> Plain:
        """The resolved config as plain containers, not yet checked."""
        self.let_targets_import()
        with self._hydra():
            try:
                return resolve(self._compose(overrides))
            except ConfigCompositionException as error:
                if "Could not override" in str(error) and "To append to your config" in str(error):
                    self._explain_unknown_key(overrides)
                raise

    def hydra_settings(self, overrides: Sequence[str]) -> DictConfig:
        """Hydra's own section, for a launch as a whole. Reading a default folder from it imports torch."""
        with self._hydra():
            fixed = [as_typed(override) for override in parsed(overrides) if not override.is_sweep_override()]
            return self._compose(fixed, with_hydra=True).hydra

    def swept_keys(self, overrides: Sequence[str]) -> list[str]:
        with self._hydra():
            return [override.key_or_group for override in parsed(overrides) if override.is_sweep_override()]

    def let_targets_import(self) -> None:
        """Last on the path, so that a user's files hide no installed module."""
        own = [Path(self.config_dir).resolve(), Path(self.config_dir).resolve().parent] if self.config_dir else []
        sys.path += [folder for folder in map(str, [*own, Path.cwd()]) if folder not in sys.path]

    def choices(self, group: str) -> list[str]:
        with self._hydra():
            return GlobalHydra.instance().config_loader().get_group_options(group)

    def _compose(self, overrides: Sequence[str], *, with_hydra: bool = False) -> DictConfig:
        typed = [as_typed(override) for override in parsed(overrides)]
        try:
            return compose(self.config_name or "config", typed, return_hydra_config=with_hydra)
        except (AssertionError, AttributeError) as error:  # OmegaConf's answers to adding keys under a null
            if not typed:
                raise
            self._compose(typed[:-1])  # which raises if an earlier override is the cause
            raise UserError(
                f"Hydra cannot apply {typed[-1]} to a section that is null. Set it in a config file instead, such as "
                "one under conf/experiment."
            ) from error

    def _explain_unknown_key(self, overrides: Sequence[str]) -> None:
        """Hydra advises a `+`, which would hide a typo. Force the key in and let the schema judge it."""
        loader = GlobalHydra.instance().config_loader()
        forced = [
            override
            if override.startswith(("+", "~", "hydra")) or loader.get_group_options(override.partition("=")[0])
            else f"++{override}"
            for override in overrides
        ]
        parse(Config, resolve(self._compose(forced)))

    @contextmanager
    def _hydra(self) -> Iterator[None]:
        """A Hydra of our own, which leaves a running one as it was."""
        running = GlobalHydra.instance().hydra
        GlobalHydra.instance().clear()
        try:
            root = _PACKAGE / self.config_path if self.config_path else CONF
            with initialize_config_dir(str(root), version_base=HYDRA_VERSION):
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


def load_config(overrides: Sequence[str], composer: Composer | None = None) -> Config:
    config = parse(Config, (composer or Composer()).compose(overrides))
    config.check_paths()
    return config


def _required(what: str, *, _node_: Any) -> NoReturn:
    """`${required:'...'}` in a recipe. OmegaConf's own `???` cannot replace a default that is merged before it."""
    key = _node_._get_full_key(None)
    raise UserError(f"{key} has no default in this recipe. Set {key} to {what}.")


OmegaConf.register_new_resolver("required", _required)


def resolve(composed: DictConfig) -> Plain:
    try:
        plain: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} has no default in this recipe. Set {error.full_key}=...") from error
    except InterpolationResolutionError as error:
        _, ours, message = str(error).partition("UserError raised while resolving interpolation: ")
        raise UserError(message.partition("\n")[0] if ours else f"The config does not resolve: {error}") from error
    return _with_nan_as_text(plain)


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
