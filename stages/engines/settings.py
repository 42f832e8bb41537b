"""`EngineSettings` are all that an engine knows of the run, beside its own model's settings in its `ModelSpec`."""

from dataclasses import dataclass

from conf.redaction import Redactor
from conf.schema import Config, DataConfig
from conf.secrets import redactor_for
from stages.engines.workload import Workload
from stages.images.store import ImageStore


@dataclass(frozen=True)
class EngineSettings:
    workload: Workload
    seed: int
    value_head_std: float | None
    episodes: int
    bucket_mb: float
    fast_paths: bool
    offloads: bool
    offload_to: str
    start_timeout_s: float
    step_timeout_s: float
    chat: DataConfig  # only its chat template, with that template's arguments and time, and `processor_args`
    images: ImageStore
    image_cache_gb: float
    redactor: Redactor  # an export stores the template's arguments

    replay_routing: bool
    sync_sources: frozenset[str]  # the trainers whose weights another model is given
    concurrent_rollouts: int
    top_k: int
    has_stop_strings: bool
    serves_an_agent: bool  # whose requests may bring stop strings and grammars

    @classmethod
    def of(cls, config: Config) -> "EngineSettings":
        runtime, data = config.runtime, config.data
        samplings = [alone.sampling for alone in config.by_task.values()]
        chat = DataConfig(
            chat_template=data.chat_template,
            template_args=data.template_args,
            template_time=data.template_time,
            processor_args=data.processor_args,
        )
        return cls(
            workload=Workload.of(config),
            seed=runtime.seed,
            value_head_std=config.algorithm.value_head_std,
            episodes=runtime.num_episode,
            bucket_mb=runtime.bucket_mb,
            fast_paths=runtime.fast_paths,
            offloads=runtime.offload != "never",
            offload_to=runtime.offload_to,
            start_timeout_s=runtime.start_timeout_s,
            step_timeout_s=runtime.step_timeout_s,
            chat=chat,
            images=ImageStore.of_run(config),
            image_cache_gb=runtime.image_cache_gb,
            redactor=redactor_for(config),
            replay_routing=config.algorithm.replay_routing,
            sync_sources=frozenset(config.workflow.sync.values()),
            concurrent_rollouts=config.rollout.concurrency,
            top_k=max(one.top_k for one in samplings),
            has_stop_strings=any(one.stop for one in samplings),
            serves_an_agent=config.has_agent,
        )
