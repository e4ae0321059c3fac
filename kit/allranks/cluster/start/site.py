"""A site's options for ipyparallel: an IPython profile, with --set on top."""

from __future__ import annotations

import os
import traceback
from typing import Any

import ipyparallel
from ipyparallel.cluster import launcher as launchers
from IPython.paths import locate_profile
from traitlets import TraitError
from traitlets.config import Config
from traitlets.config.loader import load_pyconfig_files

from allranks.cluster.start.options import Options
from allranks.errors import AllranksError


def configuration(options: Options) -> Any:
    """Make ipyparallel's `Config` from the profile and the settings."""
    config = Config()
    if options.profile:
        config = _read_profile(options.profile)
    for name, value in options.settings.items():
        class_name, trait = name.split(".")
        config[class_name][trait] = _parse_setting(class_name, trait, value)
    # Both spellings are common, and the controller refuses to be given an option twice.
    for trait in ("ip", "location"):
        value = config.IPController.pop(trait, None)
        if value:
            config.Cluster.setdefault(f"controller_{trait}", value)
    return config


def _read_profile(profile: str) -> Any:
    folder = profile
    try:
        if not os.path.isdir(profile):
            folder = locate_profile(profile)
    except OSError:
        raise AllranksError(
            f"There is no IPython profile {profile!r}. Create it with: ipython profile create --parallel {profile}"
        ) from None
    config = Config()
    for part in ("cluster", "controller", "engine"):
        name = f"ip{part}_config.py"
        try:
            config.merge(load_pyconfig_files([name], folder))
        except Exception as error:
            reason = traceback.format_exception_only(error)[-1].strip()
            raise AllranksError(f"{os.path.join(folder, name)} raised {reason}. Correct that file.") from None
    return config


def _parse_setting(class_name: str, trait_name: str, value: object) -> object:
    """Check that the option exists, and read text as ipyparallel would read it from a command line."""
    from ipyparallel.controller.app import IPController
    from ipyparallel.controller.heartmonitor import HeartMonitor
    from ipyparallel.engine.app import IPEngine

    others = {cls.__name__: cls for cls in (ipyparallel.Cluster, IPController, HeartMonitor, IPEngine)}
    owner: Any = others.get(class_name, getattr(launchers, class_name, None))
    trait = None
    if hasattr(owner, "class_traits"):
        trait = owner.class_traits(config=True).get(trait_name)
    if trait is None:
        raise AllranksError(
            f"ipyparallel has no option {class_name}.{trait_name}. `ipcluster start --help-all` lists them."
        )
    if not isinstance(value, str):
        return value
    try:
        return trait.from_string(value)
    except (ValueError, SyntaxError, TraitError):
        raise AllranksError(f"{class_name}.{trait_name} takes {trait.info()}, not {value!r}.") from None
