import json

import pytest

pytestmark = pytest.mark.long


def measure(hosts, tmp_path, *settings):
    with hosts.rota("doctor", "doctor.format=json", *settings, log=tmp_path / "log") as doctor:
        status = doctor.status()
    assert "{\n" in doctor.output, doctor.output
    found = json.loads(doctor.output[doctor.output.index("{\n") :])
    assert status == (0 if found["healthy"] else 1)
    return found, [(diagnosis["kind"], diagnosis["hosts"]) for diagnosis in found["verdicts"] if diagnosis["fault"]]


def test_healthy_hosts_have_no_fault(hosts, tmp_path):
    found, faults = measure(hosts, tmp_path)
    assert (faults, found["hosts"], len(found["links"])) == ([], hosts.addresses, 3)


@pytest.mark.parametrize("lossy", [0, 1, 2])
def test_the_host_that_loses_packets_is_named(hosts, tmp_path, lossy):
    hosts.lose(lossy, percent=3)
    found, faults = measure(hosts, tmp_path)
    assert faults == [("slow_link", [hosts.addresses[lossy]])]
    assert "TCP retransmissions" in found["verdicts"][0]["finding"]
    assert all((min(link["retransmissions"]) > 30) == (lossy in link["ranks"]) for link in found["links"])


def test_a_host_that_does_not_see_the_run_directory_is_named(hosts, tmp_path, unshared):
    found, faults = measure(hosts, tmp_path, f"runtime.output_dir={unshared}/run")
    assert faults == [("run_directory", [hosts.addresses[2]])]
    assert found["collectives"]


def test_transfers_that_hang_end_in_a_diagnosis(hosts, tmp_path):
    """As with a wrong MTU: small packets pass between two hosts, and full ones never do."""
    hosts.filter('iifname "port1" oifname "port2" meta length > 1400')
    _, faults = measure(hosts, tmp_path, "doctor.timeout_s=8")
    assert faults == [("no_link", hosts.addresses[1:])]
