"""Check a cluster's devices and network, on the slots and with the network profile that a run would have.

It takes a run's settings, and needs no weights or data. Without an experiment it checks the whole cluster.
doctor.format=json prints JSON. Exit status: 0 healthy, 1 a fault, 2 refused.
"""

import json

from flows.doctor.diagnosis import as_json, as_text, diagnose
from flows.doctor.health_check import check_cluster
from flows.launch.arguments import config_from_arguments, run_command
from flows.process.errors import printable


def main() -> int:
    config = config_from_arguments("flows.doctor", __doc__)
    findings = check_cluster(config)
    diagnoses = diagnose(findings)
    if config.doctor.format == "json":
        print(json.dumps(as_json(findings, diagnoses), indent=2))
    else:
        print(printable(as_text(findings, diagnoses)))
    return int(any(diagnosis.fault for diagnosis in diagnoses))


if __name__ == "__main__":
    run_command(main)
