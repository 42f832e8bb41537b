"""The password of `flows.serve` comes from Prefect's own settings, or else from a file that only its user can read."""

import os
import secrets
from pathlib import Path

from filelock import FileLock


def new_password() -> str:
    """Return a random password in the form `name:password`, which Prefect's login page takes as one text."""
    return f"rota:{secrets.token_hex(16)}"


def configured_password() -> str | None:
    """Return the password that the user has given Prefect: the server's, or else the client's."""
    from prefect.settings import get_current_settings

    settings = get_current_settings()
    for given in (settings.server.api.auth_string, settings.api.auth_string):
        if given and given.get_secret_value():
            return given.get_secret_value()
    return None


def password_file() -> Path:
    from prefect.settings import get_current_settings

    return get_current_settings().home / "rota-serve-password"


def stored_password() -> str | None:
    """Return the file's password, unless another user could have read or written it."""
    try:
        with open(password_file(), encoding="utf-8", errors="replace") as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.getuid() or status.st_mode & 0o077:
                return None
            return file.read().strip() or None
    except OSError:
        return None


def keep_password() -> str:
    """Return the stored password, after making one if there is none. It lasts, so that runs outlive a restart."""
    path = password_file()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(f"{path}.lock", timeout=10):
        password = stored_password()
        if password is None:
            password = new_password()
            path.unlink(missing_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                print(password, file=file)
    return password
