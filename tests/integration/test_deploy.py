"""The files in deploy/ are valid and safe. test_hosts.py and test_slurm.py run the commands in them."""

import configparser
import json
import os
import re
import shlex
import shutil
import subprocess

import pytest
import yaml
from cryptography import x509
from deployment import DEPLOY, PATH, get_compose_command, load_compose_file, make_certificates, require_programs

from bigface.jobs.config import JobFileError, read_job
from bigface.jobs.supervision import EXIT_CODES

JOB_PATH = "/srv/bigface/job.toml"
NON_RETRYABLE_EXIT_CODES = [EXIT_CODES[cause] for cause in ("bad job file", "rejected", "deadline")]
KUBERNETES_RESOURCES = list(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))

SYSTEMD_VERIFY = "systemd-analyze verify --recursive-errors=no --man=no {}"
# For each file, the command that validates it, and a substitution that the command must reject.
VALIDATORS = {
    "kubernetes.yaml": ("kubernetes-validate --strict {}", "runAsNonRoot", "runAsNonroot"),
    "compose.yaml": ("docker-compose -f {} config -q", "read_only", "readonly"),
    "bigface.service": (SYSTEMD_VERIFY, "NoNewPrivileges", "NoNewPriviliges"),
    "bigface.timer": (SYSTEMD_VERIFY, "02:00", "25:00"),
    "slurm.sh": ("shellcheck {}", '"$job"', '"$jbo"'),
    "make-certificates.sh": ("shellcheck {}", "done", "doen"),
}


@pytest.mark.parametrize("name", VALIDATORS)
def test_validator_accepts_the_file_and_rejects_a_corrupted_copy(name, tmp_path):
    command, valid_text, invalid_text = VALIDATORS[name]
    require_programs(command.split()[0])
    deploy_copy = shutil.copytree(DEPLOY, tmp_path / "deploy")
    # systemd-analyze requires the program to exist.
    service = deploy_copy / "bigface.service"
    service.write_text(service.read_text().replace("/opt/bigface/bin/bigface", shutil.which("bigface", path=PATH)))
    environment = os.environ | {"PATH": PATH, "BIGFACE_TLS": "/tls", "BIGFACE_FOLDER": "/data"}

    def run_validator():
        arguments = [argument.format(deploy_copy / name) for argument in command.split()]
        return subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=100)

    result = run_validator()
    assert result.returncode == 0, result.stdout + result.stderr
    assert "warn" not in (result.stdout + result.stderr).lower()
    (deploy_copy / name).write_text((deploy_copy / name).read_text().replace(valid_text, invalid_text))
    assert run_validator().returncode != 0


def test_job_file_is_valid_and_fits_the_deployment(tmp_path):
    job = read_job(DEPLOY / "job.toml")
    # The only directory that the containers and the service may write to.
    assert all(path.startswith(f"{DEPLOY}/data/") for path in (job.source, job.store, job.models))
    hours, minutes = re.search(r"--time=(\d+):(\d+):", (DEPLOY / "slurm.sh").read_text()).groups()
    assert job.deadline < 3600 * int(hours) + 60 * int(minutes)
    (tmp_path / "job.toml").write_text((DEPLOY / "job.toml").read_text().replace("deadline", "dedline"))
    with pytest.raises(JobFileError, match="dedline"):
        read_job(tmp_path / "job.toml")


def test_image_is_not_root_and_contains_only_the_job_files():
    lines = (DEPLOY / "Dockerfile").read_text().splitlines()
    assert [line for line in lines if line.startswith(("USER", "EXPOSE"))] == ["USER 10001:10001"]
    assert "COPY --chmod=644 deploy/job.toml deploy/*.onnx /srv/bigface/" in lines
    assert json.loads(lines[-1].removeprefix("CMD")) == ["bigface", "run", JOB_PATH]
    rules = [line for line in (DEPLOY.parent / ".dockerignore").read_text().splitlines() if line[0] != "#"]
    assert rules[0] == "*"
    assert [rule for rule in rules if rule.startswith("!deploy")] == ["!deploy/job.toml", "!deploy/*.onnx"]


def test_image_and_service_use_preinstalled_networks():
    lines = (DEPLOY / "Dockerfile").read_text().splitlines()
    assert {"RUN python -m bigface.photos /srv/bigface", "ENV BIGFACE_MODELS=/srv/bigface"} <= set(lines)
    assert "Environment=BIGFACE_MODELS=/srv/bigface" in (DEPLOY / "bigface.service").read_text().splitlines()


def test_compose_is_not_root_and_publishes_no_port():
    compose = load_compose_file()
    for service in compose["services"].values():
        assert service["user"] == "10001:10001"
        assert not {"ports", "network_mode", "networks", "privileged"} & set(service)
    assert compose["networks"]["default"]["internal"]
    assert compose["services"]["job"]["restart"] == "no"
    assert get_compose_command("job")[:3] == ["bigface", "run", JOB_PATH]


def test_compose_spills_to_a_volume_that_the_job_and_the_workers_share():
    compose = load_compose_file()
    (volume,) = compose["volumes"]
    for service in (compose["services"]["job"], compose["services"]["worker"]):
        directory = service["environment"]["DASK_TEMPORARY_DIRECTORY"]
        assert {f"{volume}:{directory}", "/tmp"} <= set(service["volumes"])
        assert "tmpfs" not in service
    # A new volume takes its owner from the image.
    assert re.search(rf"install -d -o bigface .*{directory}", (DEPLOY / "Dockerfile").read_text())


def test_kubernetes_spills_to_a_volume_that_the_job_and_the_workers_share():
    _, worker, job = (pod["spec"] for pod in list_pod_templates())
    environment = {variable["name"]: variable["value"] for variable in job["containers"][0]["env"]}
    mount = {"name": "data", "mountPath": os.path.dirname(environment["DASK_TEMPORARY_DIRECTORY"])}  # noqa: PTH120
    for pod in (worker, job):
        assert mount in pod["containers"][0]["volumeMounts"]
        assert {"name": "data", "persistentVolumeClaim": {"claimName": "bigface-data"}} in pod["volumes"]


def list_specs(kind):
    return [resource["spec"] for resource in KUBERNETES_RESOURCES if resource["kind"] == kind]


def list_pod_templates():
    """Return the pod templates of the scheduler, the workers and the job."""
    return [spec["template"] for spec in (*list_specs("Deployment"), list_specs("CronJob")[0]["jobTemplate"]["spec"])]


def test_kubernetes_runs_the_compose_commands_as_non_root():
    """test_hosts.py runs these commands."""
    for pod, service in zip(list_pod_templates(), ("scheduler", "worker", "job"), strict=True):
        (container,) = pod["spec"]["containers"]
        assert [argument.replace("//bigface-", "//") for argument in container["command"]] == get_compose_command(
            service
        )
        assert pod["spec"]["securityContext"]["runAsNonRoot"]
        assert container["securityContext"]["allowPrivilegeEscalation"] is False
        assert "hostNetwork" not in pod["spec"]
        assert "ports" not in container


def test_kubernetes_chowns_the_volume_to_the_job_user():
    (chown_pod,) = [spec["template"]["spec"] for spec in list_specs("Job")]
    job = list_pod_templates()[-1]["spec"]
    user = job["securityContext"]["runAsUser"]
    (container,) = chown_pod["containers"]
    (mount,) = container["volumeMounts"]
    (volume,) = chown_pod["volumes"]
    assert container["command"] == ["chown", f"{user}:{user}", mount["mountPath"]]
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["CHOWN"]}
    assert volume in job["volumes"]


def test_kubernetes_allows_ingress_only_from_its_pods_to_the_tls_ports():
    (service,) = list_specs("Service")
    (policy,) = list_specs("NetworkPolicy")
    assert service["type"] == "ClusterIP"
    assert [port["port"] for port in service["ports"]] == [8786]
    assert service["selector"] == list_pod_templates()[0]["metadata"]["labels"]
    (rule,) = policy["ingress"]
    assert rule["from"] == [{"podSelector": policy["podSelector"]}]
    assert {port["port"] for port in rule["ports"]} == {8786, 8788, 8789}
    selector_labels = policy["podSelector"]["matchLabels"]
    assert all(selector_labels.items() <= pod["metadata"]["labels"].items() for pod in list_pod_templates())


def test_kubernetes_does_not_retry_a_rejection():
    (cron,) = list_specs("CronJob")
    job = cron["jobTemplate"]["spec"]
    assert job["podFailurePolicy"]["rules"] == [
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": NON_RETRYABLE_EXIT_CODES}}
    ]
    assert job["template"]["spec"]["restartPolicy"] == "Never"
    # The validator accepts any schedule.
    assert re.fullmatch(r"[1-5]?\d (1?\d|2[0-3]) \* \* \*", cron["schedule"])


def test_service_is_not_root_and_does_not_retry_a_rejection():
    unit = configparser.ConfigParser()
    unit.read(DEPLOY / "bigface.service")
    assert unit["Service"]["User"] == "bigface"
    assert unit["Service"]["ExecStart"].endswith(f"/bigface run {JOB_PATH}")
    assert unit["Service"]["RestartPreventExitStatus"].split() == [str(code) for code in NON_RETRYABLE_EXIT_CODES]


def test_every_dask_process_uses_tls_and_binds_http_to_loopback():
    script = (DEPLOY / "slurm.sh").read_text().replace("\\\n", "")
    commands = [shlex.split(line) for line in re.findall(r"dask (?:scheduler|worker) .*", script)]
    assert len(commands) == 2
    for command in (*commands, get_compose_command("scheduler"), get_compose_command("worker")):
        assert {"--tls-ca-file", "--tls-cert", "--tls-key", "--no-dashboard"} <= set(command)
        assert command[command.index("--dashboard-address") + 1].startswith("127.0.0.1:")


def test_certificates_are_private_and_no_signing_key_remains(tmp_path):
    directory = make_certificates(tmp_path / "tls")
    files = {str(path.relative_to(directory)): path for path in directory.rglob("*.*")}
    roles = ("scheduler", "worker", "client")
    assert set(files) == {f"{role}/{name}.pem" for role in roles for name in ("ca", "cert", "key")}
    assert not any(path.stat().st_mode & 0o077 for path in files.values())
    ca = x509.load_pem_x509_certificate(files["client/ca.pem"].read_bytes())
    for role in roles:
        certificate = x509.load_pem_x509_certificate(files[f"{role}/cert.pem"].read_bytes())
        certificate.verify_directly_issued_by(ca)
        assert not certificate.extensions.get_extension_for_class(x509.BasicConstraints).value.ca
    # A second run must not replace the keys of a running cluster.
    with pytest.raises(subprocess.CalledProcessError):
        make_certificates(directory)
