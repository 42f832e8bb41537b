"""The pretend machine's GPUs, and the environment variables that carry them to every child process."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
VARIABLE = "ROTA_PRETEND_GPU"
NAME = "Pretend GPU"


@dataclass(frozen=True)
class PretendMachine:
    fault_log: str  # a file to which every process adds its faults, since the code under test may catch them
    gpus: int = 1
    memory_gib: float = 4
    capability: str = "9.0"

    @classmethod
    def current(cls):
        return cls(**json.loads(os.environ[VARIABLE]))

    def environment(self):
        """Return this process's variables, with those that switch the pretend GPU on and hide a real one."""
        hidden = ("CUDA_VISIBLE_DEVICES", "DS_ACCELERATOR", "ROTA_SGLANG_PYTHON")
        variables = {name: value for name, value in os.environ.items() if name not in hidden}
        import_path = [str(FOLDER / "startup"), str(FOLDER.parents[1]), variables.get("PYTHONPATH")]
        return variables | {
            VARIABLE: json.dumps(asdict(self)),
            "PYTHONPATH": os.pathsep.join(filter(None, import_path)),
            "PATH": os.pathsep.join([str(FOLDER / "bin"), variables.get("PATH", os.defpath)]),
            # Neither compiler understands the replaced functions of torch.
            "PYTORCH_JIT": "0",
            "TORCHDYNAMO_DISABLE": "1",
        }

    def faults(self):
        """Return the faults of all processes so far."""
        log = Path(self.fault_log)
        return log.read_text().splitlines() if log.exists() else []

    @property
    def memory_bytes(self):
        return int(self.memory_gib * 2**30)

    @property
    def major_and_minor(self):
        major, minor = self.capability.split(".")
        return int(major), int(minor)


def uuid_of(index):
    return f"GPU-00000000-0000-0000-0000-{index:012d}"
