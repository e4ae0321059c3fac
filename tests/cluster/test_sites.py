"""What ranks are given at a site: their GPUs, their variables and their network."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import allranks
from allranks.cluster.links.attach import find_controller
from allranks.cluster.links.gpus import share_out
from allranks.cluster.start.launchers import launcher_for
from allranks.cluster.start.options import Options
from allranks.cluster.start.site import configuration
from allranks.rank.supervised import gpus
from tests.ranks import eventually
from tests.recording.test_surroundings import UNSHARE, needs_namespaces

CUDA, ROCR, HIP = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"


@pytest.fixture
def view(tmp_path_factory, monkeypatch):
    """What a process sees with these variables, on a host with these files in /dev."""

    def look(variables, files=""):
        folder = tmp_path_factory.mktemp("dev")
        (folder / "dri").mkdir()
        for file in files.split():
            (folder / file).touch()
        monkeypatch.setattr(gpus, "DEVICES", folder)
        with monkeypatch.context() as inner:
            inner.setattr(os, "environ", variables)
            return gpus.visible()

    return look


SHARES = {
    "a host's own": ([({}, "nvidia0 nvidia1")] * 2, 1, [(0,), (1,)]),
    "one list for all": ([({CUDA: "4,5,6,7"}, "nvidia4 nvidia5 nvidia6 nvidia7")] * 2, 2, [(0, 1), (2, 3)]),
    "one list, without files": ([({CUDA: "0,1"}, "")] * 2, 1, [(0,), (1,)]),
    "too few are not used twice": ([({CUDA: "0"}, "nvidia0")] * 2, 1, [(0,), (1,)]),
    "a list for each": ([({CUDA: each}, "nvidia0 nvidia1") for each in "01"], 1, [(0,), (0,)]),
    "confined": ([({CUDA: "0"}, f"nvidiactl nvidia{each}") for each in "01"], 1, [(0,), (0,)]),
    "confined to two": ([({CUDA: "0,1"}, f"nvidia{a} nvidia{b}") for a, b in ("01", "23")], 2, [(0, 1)] * 2),
    "confined in pairs": (
        [({CUDA: "0,1"}, f"nvidia{a} nvidia{b}") for a, b in ("01", "23") * 2], 1, [(0,), (0,), (1,), (1,)],
    ),
    "confined, without files": ([({ROCR: "0,1"}, "")] * 3, 2, [(0, 1)] * 3),
    "confined on ROCm": ([({ROCR: "0"}, f"kfd dri/renderD{each}") for each in (128, 129)], 1, [(0,), (0,)]),
    "HIP within ROCr": ([({ROCR: "0,1", HIP: each}, "dri/renderD128 dri/renderD129") for each in "01"], 1, [(0,)] * 2),
}  # fmt: skip


@pytest.mark.parametrize("name", SHARES)
def test_each_rank_asks_for_gpus_of_its_own(view, name):
    ranks, each, expected = SHARES[name]
    assert share_out([(host, view(*rank)) for host in ("alder", "birch") for rank in ranks], each) == expected * 2


@pytest.mark.skipif(bool(gpus.visible().files), reason="here the ranks do see the same GPU")
@pytest.mark.exhaustive
@pytest.mark.cluster(2, env={CUDA: "0"})
def test_ranks_that_each_see_a_gpu_0_all_ask_for_it(ranks):
    ranks.healthy("assert jax.config.values['jax_cuda_visible_devices'] == '0'")
    ranks.healthy("assert jax.config.values['jax_rocm_visible_devices'] == '0'")


@pytest.mark.slow
@pytest.mark.cluster(2)
def test_the_runtimes_flags_are_named_where_programs_differ(ranks):
    ranks.healthy("os.environ['LIBTPU_INIT_ARGS'] = f'--xla_tpu_scoped_vmem_limit_kib={rank}'")
    report = ranks.run("jax.jit(lambda x: (x + rank).sum())(x)")
    assert report.cause == "program"
    assert "LIBTPU_INIT_ARGS" in str(report)


@pytest.mark.slow
@pytest.mark.cluster(2)
def test_nccls_warnings_count_though_they_go_to_stdout(ranks, tmp_path):
    warning = "alder:12:34 [0] misc/socket.cc:49 NCCL WARN socketProgress: Connection closed by remote peer"
    text, session = f"no CUDA error or NCCL WARN so far; Check failed: 0\n{warning}\n".encode(), ranks.session
    ranks.submit(f"os.write(1, {text!r})\nwhile not os.path.exists('{tmp_path}/go'): time.sleep(0.02)")
    try:
        messages = eventually(lambda: (seen := session.look(session.number)[0].ranks.get(1)) and seen.messages)
    finally:
        (tmp_path / "go").touch()
        session.finish()
    assert [message.text for message in messages] == [warning]


@pytest.mark.slow
@pytest.mark.cluster(2)
@pytest.mark.spoils_cluster
def test_recover_says_why_it_cannot_free_a_gpu(ranks, monkeypatch):
    ranks.healthy("float(x.sum())")
    assert ranks.run("if rank == 0: float(x.sum())", guard=False).cause == "absent"
    monkeypatch.setattr(ranks.session.ranks, "devices", dict.fromkeys(range(2), "1 GPU device"))
    with pytest.raises(allranks.AllranksError, match=r"GPUs and TPUs do not use those\. Run `%ranks restart`"):
        ranks.session.recover()


@pytest.fixture
def launcher(tmp_path):
    def make(kind, **settings):
        options = Options(launcher=kind, settings={name.replace("__", "."): value for name, value in settings.items()})
        return launcher_for(options, configuration(options), profile_dir=str(tmp_path))

    return make


@pytest.mark.parametrize(
    ("files", "transports"), [("", "self,sm"), ("nvidiactl", "self,sm,cuda"), ("kfd", "self,sm,rocm")]
)
def test_local_mpi_ranks_keep_ucxs_transports_for_gpus(view, launcher, monkeypatch, files, transports):
    view({}, files)
    mpi = launcher("mpi", MPILauncher__mpi_cmd=["true"])
    monkeypatch.delenv("UCX_TLS", raising=False)
    assert mpi.environment(on_loopback=True)["UCX_TLS"] == transports
    monkeypatch.setenv("UCX_TLS", "all")
    assert not [name for name in mpi.environment(on_loopback=True) if name.startswith("UCX")]


def test_ssh_passes_on_the_compilers_flags(launcher, monkeypatch):
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--flag")
    ssh = launcher("ssh", SSHEngineSetLauncher__engines={"alder": 2}, SSHEngineSetLauncher__ssh_cmd=["true"])
    assert ssh.environment(on_loopback=False)["LIBTPU_INIT_ARGS"] == "--flag"


@pytest.mark.parametrize(("options", "command"), [("", ["true", "--export=ALL"]), ("--export=ALL,A=1", ["true"])])
def test_slurm_exports_all_variables_unless_the_user_says_otherwise(launcher, monkeypatch, options, command):
    monkeypatch.setenv("SBATCH_EXPORT", "NONE")
    slurm = launcher("slurm", SlurmLauncher__submit_command=["true"], SlurmLauncher__options=options).engines
    assert (slurm.submit_command, os.environ.get("SBATCH_EXPORT")) == (command, None)
    assert "srun --export=ALL " in slurm.default_template


@pytest.mark.parametrize("trait", ["controller_ip", "controller_location"])
@pytest.mark.slow
def test_an_ipv6_address_gets_a_clear_message(trait):
    with pytest.raises(allranks.AllranksError, match="::1 has only IPv6, and allranks connects its ranks over IPv4"):
        allranks.Cluster(1, settings={f"Cluster.{trait}": "::1"})


def test_a_controller_on_ipv6_gets_a_clear_message(tmp_path):
    connection = {"interface": "tcp://[::1]", "location": "here", "registration": 1, "notification": 2}
    (tmp_path / "client.json").write_text(json.dumps(connection))
    with pytest.raises(allranks.AllranksError, match=r"has only IPv6.* Start the controller with an IPv4 address"):
        find_controller(str(tmp_path / "client.json"))


@needs_namespaces
@pytest.mark.skipif(not shutil.which("ip"), reason="iproute2 is not installed")
@pytest.mark.slow
def test_a_network_without_ipv4_gets_a_clear_message_before_a_job_is_submitted():
    start = (
        "import allranks; allranks.Cluster(2, launcher='slurm', settings={'SlurmLauncher.submit_command': ['false']})"
    )
    script = 'ip link set lo up && ip addr add fd00::1/64 dev lo || exit 77; exec "$@"'
    command = [*UNSHARE, "--net", "sh", "-c", script, "sh", sys.executable, "-c", start]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    if result.returncode == 77:
        pytest.skip("this kernel has no IPv6")
    assert "has only IPv6" in result.stderr
    assert "allranks record" in result.stderr
