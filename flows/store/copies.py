"""`copies/` holds each episode's metrics and samples once more, with a checksum. They outlive the journal."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from conf.errors import Refusal
from flows.store import checksums, durable
from flows.store.samples import sample_file

NAME = re.compile(r"episode-([0-9]{6,})\.json")


class Copies:
    def __init__(self, folder: Path, metrics: durable.JsonLines) -> None:
        self.folder, self._metrics = folder, metrics

    def keep(self, episode: int, metrics: dict[str, Any] | None, phases: Iterable[str]) -> None:
        """Copy an episode's metrics and samples. Episode 0 has no metrics."""
        files = [sample_file(self.folder.parent, phase, episode) for phase in phases]
        samples = {file.name: file.read_bytes().decode(errors="replace") for file in files if file.is_file()}
        checksums.write_json(self.folder / f"episode-{episode:06d}.json", {"metrics": metrics, "samples": samples})

    def drop_after(self, episode: int) -> None:
        for number, file in self.files().items():
            if number > episode:
                file.unlink()

    def compare(self, at_least: int) -> tuple[list[dict[str, Any]], dict[Path, bytes]]:
        """Return the metrics of the finished episodes, and the right content of each file that lacks it.

        The episodes after `at_least` may be lost, since a resume can go through them again.
        """
        copies, (found, is_whole) = self._whole(), self._metrics.salvage()
        known = {row["episode"]: row for row in found if type(row.get("episode")) is int and "seconds" in row}
        known |= {episode: copy["metrics"] for episode, copy in copies.items()}
        rows: list[dict[str, Any]] = []
        while row := known.get(len(rows) + 1):
            rows.append(row)
        if len(rows) < at_least:
            raise Refusal(
                f"'{self._metrics.path}' is damaged or missing: it lacks episode {len(rows) + 1}, though there is a "
                f"checkpoint of episode {at_least}. Restore it from a copy."
            )
        samples = sample_file(self.folder.parent, "train", 0).parent
        right = {
            samples / name: text.encode()
            for episode, copy in copies.items()
            for name, text in copy["samples"].items()
            if episode <= len(rows) and Path(name).name == name
        }
        wrong = {file: text for file, text in right.items() if not file.is_file() or file.read_bytes() != text}
        if found != rows or not is_whole:
            wrong[self._metrics.path] = as_lines(rows)
        return rows, wrong

    def files(self) -> dict[int, Path]:
        return {int(match[1]): file for file, match in durable.named(self.folder, NAME) if file.is_file()}

    def _whole(self) -> dict[int, dict[str, Any]]:
        copies = {}
        for episode, file in self.files().items():
            try:
                copy = checksums.read_json(file)
            except checksums.Damaged:
                continue  # the original stands alone
            if checksums.KEY in copy:
                copies[episode] = copy
        return copies


def as_lines(rows: list[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()
