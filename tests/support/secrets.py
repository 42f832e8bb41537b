"""Secrets to plant, and a search for them."""

from pathlib import Path

MARK = "pl4nted"  # every spelling of each secret has it
PLANTED = {"SHOP": f"{MARK}/sh'op+é", "FORGE": f"{MARK}-forge"}  # no name here says that it is a secret


def files_with_a_secret(*folders):
    files = [file for folder in folders for file in Path(folder).rglob("*") if file.is_file()]
    assert files
    return sorted(str(file) for file in files if MARK.encode() in file.read_bytes())
