"""The settings with which a stored run goes on."""

from collections.abc import Sequence

from conf.load import reload_config
from conf.schema import Config
from flows.store.code import check_originals
from flows.store.continuity import check_no_secret_is_missing
from flows.store.directory import RunDirectory


def resumed_config(run_dir: str, overrides: Sequence[str] = ()) -> Config:
    directory = RunDirectory(run_dir)
    directory.require_marker()
    config = reload_config(directory.settings(), overrides)
    config.runtime.output_dir = str(directory.path)  # it may have moved
    check_no_secret_is_missing(config)
    check_originals(config, directory)
    return config
