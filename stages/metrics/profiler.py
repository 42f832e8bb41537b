"""This module runs torch's profiler on the stage calls that the `profile` settings choose."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from conf.errors import Refusal, suggest
from conf.schema import Config
from stages.engines.base import Engine


def check_profile(config: Config, stages: dict[str, int]) -> None:
    """Refuse `profile` settings that choose nothing. `stages` maps each stage on torch to its number of ranks."""
    profile = config.profile
    for name in profile.stages:
        if name not in stages:
            raise Refusal(
                f"profile.stages names '{name}', which is no stage on a torch engine. {suggest(name, stages)}"
            )
    if profile.stages and not profile.episodes:
        raise Refusal("profile.stages is set, but no episode is chosen. Add profile.episodes=[2].")
    for episode in profile.episodes:
        if not 0 <= episode <= config.runtime.num_episode:
            raise Refusal(f"profile.episodes names {episode}, and runtime.num_episode is {config.runtime.num_episode}.")
    ranks = max((stages[name] for name in profile.stages or stages), default=0)
    if profile.episodes and not (profile.ranks and all(0 <= rank < ranks for rank in profile.ranks)):
        raise Refusal(f"profile.ranks is {profile.ranks}. Name ranks from 0 to {ranks - 1}.")


@contextmanager
def profiled(engine: Engine, config: Config, stage: str, episode: int, phase: str) -> Iterator[None]:
    """Profile a chosen call into a file of its own. A stage is called for each chunk, and again in a replay."""
    rank_context, chosen = engine.rank_context, config.profile
    wanted = episode in chosen.episodes and rank_context.rank in chosen.ranks and stage in (chosen.stages or [stage])
    if not wanted or not engine.spec.on_torch:
        yield
        return
    from torch.profiler import ProfilerActivity, profile

    engine.meter.profiled = True
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if rank_context.device == "cuda" else [])]
    with profile(activities=activities, record_shapes=True) as profiler:
        yield
    folder = Path(str(config.runtime.output_dir), "profiles")
    folder.mkdir(exist_ok=True)
    files = (folder / f"{phase}-{episode}.{stage}.rank{rank_context.rank}.{call}.json.gz" for call in itertools.count())
    profiler.export_chrome_trace(str(next(file for file in files if not file.exists())))
