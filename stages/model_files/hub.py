"""A model from the Hugging Face hub, through its cache."""

import sys
from contextlib import nullcontext
from functools import cache
from pathlib import Path

from conf.errors import Refusal
from stages.model_files.metadata import NAMED_TEMPLATES, SIDE_FILES, has_weights

# Of the folders in a repository, only that of named templates is wanted.
SKIPPED = ["[!a]*/*", "a[!d]*/*", "ad[!d]*/*", "consolidated*"]


@cache
def download(name: str, revision: str | None, weights: bool) -> Path:
    """Fetch a model from the hub, and return the snapshot's folder, which is named after its commit."""
    from huggingface_hub import is_offline_mode, snapshot_download
    from huggingface_hub.errors import IncompleteSnapshotError
    from huggingface_hub.utils import disable_progress_bars

    def fetch(patterns: list[str]) -> Path:
        try:
            with nullcontext() if weights and sys.stderr.isatty() else disable_progress_bars():
                folder = snapshot_download(
                    name,
                    revision=revision,
                    allow_patterns=patterns,
                    ignore_patterns=SKIPPED,
                    local_files_only=is_offline_mode(),  # or else a commit's missing files are asked for one by one
                )
                return Path(folder)
        except IncompleteSnapshotError as offline:  # what it lacks may not be needed, and what is will be named
            return Path(offline.snapshot_path)

    small = [*SIDE_FILES, NAMED_TEMPLATES]
    try:
        folder = fetch([*small, "*.safetensors"] if weights else small)
        return fetch(["pytorch_model*.bin", "adapter_model.bin"]) if weights and not has_weights(folder) else folder
    except Exception as error:
        cause = next(iter(str(error).strip().splitlines()), "")
        at = f" at revision '{revision}'" if revision else ""
        raise Refusal(
            f"The model '{name}' is not a folder here, and the hub did not give it{at} "
            f"({type(error).__name__}: {cause}).\nCheck the name. A gated model needs HF_TOKEN."
        ) from error


def cached(name: str, revision: str | None) -> Path | None:
    """Return the model's snapshot if the hub's cache has one. The hub itself is not asked."""
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(name, "config.json", revision=revision)
    except ValueError:  # not a hub name
        return None
    return Path(found).parent if isinstance(found, str) else None
