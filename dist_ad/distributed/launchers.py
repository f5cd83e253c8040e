"""Finds this process's rank under torchrun, mpirun or srun, and states it in the variables that PyTorch reads."""

import os
import socket
import time
from ipaddress import ip_address
from pathlib import Path

from dist_ad.distributed.threads import cores
from dist_ad.errors import UserError
from dist_ad.files import read_json, write_json

LOOPBACK = "127.0.0.1"
MEETING_PATIENCE_SECONDS = 600


def is_later_rank() -> bool:
    """As its launcher says, before the ranks have met."""
    names = "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"
    return next(filter(None, map(os.environ.get, names)), "0") != "0"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def variables(rank: int, size: int, local_rank: int, host: str, port: int) -> dict[str, str]:
    values = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": local_rank, "MASTER_ADDR": host, "MASTER_PORT": port}
    return {name: str(value) for name, value in values.items()}


def _from_mpi(started: int) -> tuple[dict[str, str], int]:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UserError(f"mpirun needs mpi4py and an MPI library: install the 'mpi' extra. ({error})") from error
    everyone = MPI.COMM_WORLD
    if everyone.size != started:
        raise UserError(f"mpirun started {started} ranks, and mpi4py sees {everyone.size}: their MPI libraries differ.")
    hosts = everyone.allgather(socket.gethostname())
    own = hosts[everyone.rank]
    host, port = everyone.bcast((own if len(set(hosts)) > 1 else LOOPBACK, free_port()))
    local_rank = hosts[: everyone.rank].count(own)
    return variables(everyone.rank, started, local_rank, host, port), max(1, cores() // hosts.count(own))


def _meeting_file(folder: Path) -> Path:
    step = "-".join(os.environ.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT"))
    return folder / f".meeting-{step}.json"


def _own_name() -> str:
    """SLURM's name for a node usually leads to the cluster's own network, but it may be a mere alias."""
    try:
        socket.getaddrinfo(name := os.environ["SLURMD_NODENAME"], None)
    except socket.gaierror:
        return socket.gethostname()
    return name


def _from_srun(size: int, folder: Path) -> tuple[dict[str, str], int]:
    """Rank 0 finds a free port and leaves its address in `folder`, which all nodes see."""
    rank, file = int(os.environ["SLURM_PROCID"]), _meeting_file(folder)
    if rank == 0:
        one_node = os.environ.get("SLURM_STEP_NUM_NODES") == "1"
        write_json(file, [LOOPBACK if one_node else _own_name(), free_port()])
    deadline = time.monotonic() + MEETING_PATIENCE_SECONDS
    # Listing the folder, unlike asking for the file, gets past a network file system's cache of missing names.
    while file not in folder.glob(".meeting-*"):
        if time.monotonic() > deadline:
            raise UserError(f"Rank {rank} has seen no sign of rank 0. Do all nodes share {folder}?")
        time.sleep(0.1)
    host, port = read_json(file)
    threads = int(os.environ.get("SLURM_CPUS_PER_TASK", 1))
    return variables(rank, size, int(os.environ["SLURM_LOCALID"]), host, port), threads


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def find_rank(meeting_folder: Path) -> int | None:
    """Set RANK, WORLD_SIZE and the rest. Returns the threads that suit this rank, unless the launcher has said."""
    environment, threads = os.environ, None
    # mpirun inside a SLURM job inherits the job's variables, so its own come first.
    by_mpich = "MPI_LOCALNRANKS" in environment and environment["PMI_SIZE"]
    by_mpirun = environment.get("OMPI_COMM_WORLD_SIZE") or by_mpich
    if "RANK" in environment and "WORLD_SIZE" in environment:
        found: dict[str, str] = {}
    elif by_mpirun:
        found, threads = _from_mpi(int(by_mpirun))
    elif (tasks := int(environment.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        found, threads = _from_srun(tasks, meeting_folder)
    else:
        return None
    environment.update(found)
    if _is_loopback(environment.get("MASTER_ADDR", LOOPBACK)):
        environment.setdefault("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])
    return None if "OMP_NUM_THREADS" in environment else threads


def end_meeting(folder: Path) -> None:
    _meeting_file(folder).unlink(missing_ok=True)
