"""`Apptainer` runs an image with no daemon and no cgroup, as on most shared clusters."""

import os
import shutil

from conf.errors import Refusal
from conf.schema.sandbox import SandboxConfig
from stages.sandbox.supervised import SupervisedSandbox

# Apptainer would mount what these name, or pass it to the programs.
OF_THE_CONTAINER = ("APPTAINER_BIND", "APPTAINER_MOUNT", "APPTAINERENV_", "APPTAINER_ENV", "SINGULARITY")


class Apptainer(SupervisedSandbox):
    ignores = ("url", "args", "disk_mb")  # the site's `sessiondir max size` bounds its files
    advice = "Apptainer 1.1 or later is needed, with Python 3.9 or later in the image."

    @classmethod
    def check(cls, settings: SandboxConfig) -> None:
        if not shutil.which("apptainer"):
            raise Refusal("Apptainer is not installed. Install it with `conda install -c conda-forge apptainer`.")

    def variables(self) -> dict[str, str]:
        return {"HOME": "/tmp"}

    def launch(self) -> None:
        settings = self.settings
        if not settings.image:
            raise Refusal("sandbox.backend=apptainer needs sandbox.image: a SIF file, a folder or a Docker image.")
        command = ["apptainer", "--silent", "exec", "--containall", "--no-init", "--no-privs", "--no-eval"]
        command += ["--no-mount", "hostfs,bind-paths,cwd,home", "--writable-tmpfs", "--pwd", "/tmp"]
        command += [] if settings.network else ["--net", "--network", "none"]
        command += [word for path in settings.read_only for word in ("--bind", f"{path}:{path}:ro")]
        is_of_docker = "://" not in settings.image and not os.path.exists(settings.image)
        image = f"docker://{settings.image}" if is_of_docker else settings.image
        environment = {name: value for name, value in os.environ.items() if not name.startswith(OF_THE_CONTAINER)}
        self.spawn([*command, image], self.python, env=environment)
