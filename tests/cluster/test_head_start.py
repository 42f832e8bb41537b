"""What starts beside a run's checks ends with a refusal, and no library is imported twice in a row."""

import subprocess
import sys
import textwrap
from contextlib import suppress
from unittest.mock import Mock

import psutil
import pytest

from conf.schema import ModelConfig
from flows.cluster import connect
from stages.model_files import prefetch
from stages.processes.managed import ManagedProcess
from tests.support.processes import ROOT, rota, running, wait_for

LONG_DOWNLOAD = "import sys, time; files = [open(name, 'w') for name in sys.argv[1:]]; time.sleep(600)"


def without_torch(code):
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(code)], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_bad_data_ends_the_servers_that_had_begun_and_leaves_no_database(tmp_path):
    (tmp_path / "rows.jsonl").write_text("not JSON\n")
    settings = ["+experiment=tiny", f"runtime.data_path={tmp_path}/rows.jsonl", f"runtime.output_dir={tmp_path}/run"]
    env, commands = {"PREFECT_HOME": str(tmp_path / "prefect"), "PREFECT_API_URL": None}, set()
    with rota("ppo", *settings, log=tmp_path / "log", env=env) as command:

        def has_ended():
            for process in running(command.descendants()):
                with suppress(psutil.Error):
                    commands.update(word.rpartition("/")[2] for word in process.cmdline())
            return command.process.exit_status() is not None

        wait_for(has_ended, "the refusal")
        assert command.status() == 2, command.output
        assert running(command.descendants()) == []
    assert {"head.py", "flows.ui.server"} <= commands
    assert not (tmp_path / "run").exists()
    assert not (tmp_path / "prefect" / "prefect.db").exists()


def test_a_download_that_is_given_up_leaves_no_unfinished_file(tmp_path, monkeypatch):
    unfinished, whole = tmp_path / "blob.incomplete", tmp_path / "blob"
    command = [sys.executable, "-c", LONG_DOWNLOAD, str(unfinished), str(whole)]
    monkeypatch.setattr(prefetch, "ManagedProcess", lambda *_: ManagedProcess(command))
    with prefetch.prefetching([ModelConfig("nobody/no-such-model")]):
        wait_for(whole.exists, "the download")
    assert list(tmp_path.iterdir()) == [whole]


def test_tokenizers_share_a_process_which_ends_with_the_last():
    without_torch("""
        import psutil
        from conf.schema import ModelConfig
        from stages.chat.template import TemplateOptions
        from stages.chat.tokens import Chat
        from stages.data.tokenizer import Tokenizer
        from stages.model_files.built import with_torch

        with_torch("stages.model_files.random_models:random_model", "random:llama")
        model = ModelConfig("random:llama")
        first, second = (Tokenizer(model, TemplateOptions(text)) for text in ("{{ 1 }}", "{{ 2 }}"))
        chat = [{"role": "user", "content": "Hi"}]
        assert [one.apply(Chat.prompt_text, chat) for one in (first, second)] == ["1", "2"]
        assert len(psutil.Process().children()) == 1
        del first
        assert second.apply(Chat.prompt_text, chat) == "2"
        del second
        assert psutil.Process().children() == []
    """)


def test_the_checks_that_need_torch_share_a_process():
    without_torch("""
        import psutil, pytest
        from conf.errors import Refusal
        from stages.model_files.built import one_torch_process, with_torch

        with one_torch_process():
            with_torch("os:getpid")
            (child,) = psutil.Process().children()
            with pytest.raises(Refusal, match="^There is no model 'random:none'"):
                with_torch("stages.model_files.random_models:random_shape", "random:none")
            assert psutil.Process().children() == [child]
            with pytest.raises(Refusal, match="ValueError: math domain error"):
                with_torch("math:sqrt", -1)
            with_torch("os:getpid")
        assert psutil.Process().children() == []
    """)


def test_ray_still_has_the_services_that_the_embedded_head_leaves_out():
    from ray._private.node import Node

    from flows.cluster.head import UNUSED_SERVICES

    assert all(callable(getattr(Node, service)) for service in UNUSED_SERVICES)


@pytest.mark.parametrize(("gpus", "caches_blocks"), [(0, False), (1, True)])
def test_the_heap_of_cpu_workers_has_no_caches_that_fragment_it(monkeypatch, gpus, caches_blocks):
    monkeypatch.setattr(connect, "ManagedProcess", started := Mock())
    with connect.starting_cluster(1, gpus, timeout_s=1):
        tunables = set(started.call_args.args[1]["GLIBC_TUNABLES"].split(":"))
    assert "glibc.malloc.hugetlb=1" in tunables
    assert tunables.isdisjoint({"glibc.malloc.tcache_count=0", "glibc.malloc.mxfast=0"}) == caches_blocks
