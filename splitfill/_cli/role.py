"""`splitfill router`, `prefill` and `decode`: the command's process becomes the service, or watches several ranks."""

import errno
import ipaddress
import logging
import os
import socket
import threading
from dataclasses import replace

from splitfill._addresses import family_of, is_loopback, join_address, look_up, split_address
from splitfill._hub import pinned
from splitfill._launch.child import MODULES, invocation
from splitfill._launch.ranks import LocalRanks
from splitfill.errors import StartupError
from splitfill.settings import CLUSTER_PORTS, Assignment, RoleSettings, Settings

_SIZE_FLAGS = {"prefill": "--cp", "decode": "--decode-ranks"}

logger = logging.getLogger(__name__)


def run(role: str, settings: Settings, own: RoleSettings) -> None:
    """Ends only by an error or by KeyboardInterrupt."""
    assignments = assignments_of(role, settings, own)
    settings = pinned(assignments[0].settings)
    assignments = [replace(assignment, settings=settings) for assignment in assignments]
    if len(assignments) == 1:
        command, environment = invocation(MODULES[role], assignments[0])
        os.execve(command[0], command, environment)
    else:
        with LocalRanks(MODULES[role], assignments):
            logger.info("Ready.")
            threading.Event().wait()


def assignments_of(role: str, settings: Settings, own: RoleSettings) -> list[Assignment]:
    host, port = _own_address(own.cluster_host), own.cluster_port or CLUSTER_PORTS[role]
    if not (ipaddress.ip_address(host).is_loopback or settings.cluster_secret or settings.cluster_tls_cert):
        raise StartupError(
            f"Anyone who reaches {host} could use this service. Give every service the same "
            "SPLITFILL_CLUSTER_SECRET, or --cluster-tls-cert."
        )
    address = join_address(host, port)
    if role == "router":
        prefill = _sources("--prefill-workers", own.prefill_workers, "prefill")
        decode = () if own.decode_workers == "none" else _sources("--decode-workers", own.decode_workers, "decode")
        return [Assignment(settings, address, prefill_addresses=prefill, decode_addresses=decode)]
    _check_ranks(own, _SIZE_FLAGS[role], settings.ranks_of(role))
    if own.rank:
        address = _with_port("--leader", own.leader, port)
    if role == "decode":
        _check_intakes(own, address, range(port, port + settings.decode_ranks))
        # It is not told prefill's size, and must not refuse --same-bits over the default. The router compares them.
        settings = replace(settings, cp=settings.decode_ranks)
    assignments = []
    for index, rank in enumerate(range(own.rank, own.rank + own.local_ranks)):
        assignment = Assignment(settings, address, rank, local_index=index, local_count=own.local_ranks)
        if role == "decode":
            assignment = replace(assignment, intake_address=join_address(host, port + rank))
        if own.health_port and not index:  # one answers for all, since they restart together
            assignment = replace(assignment, health_address=join_address(host, own.health_port))
        assignments.append(assignment)
    return assignments


def _check_ranks(own: RoleSettings, flag: str, ranks: int) -> None:
    if own.rank + own.local_ranks > ranks:
        local = f" and --local-ranks is {own.local_ranks}" if own.local_ranks > 1 else ""
        raise StartupError(
            f"--rank is {own.rank}{local}, but {flag} is {ranks}. Ranks count from 0 and stay below {flag}."
        )


def _check_intakes(own: RoleSettings, leader: str, ports: range) -> None:
    """Prefill sends KV to every decode rank, each at its own port."""
    listening = f"The decode ranks listen on ports {ports[0]} to {ports[-1]}, one each"
    if ports[-1] > 65535:
        raise StartupError(f"{listening}, and the last port is 65535. Lower --cluster-port.")
    if own.health_port in ports:
        raise StartupError(f"{listening}. Choose a --health-port outside them.")
    if own.rank and is_loopback(own.cluster_host.strip("[]")) and not is_loopback(split_address(leader)[0]):
        raise StartupError(
            f"--leader is {own.leader}, but --cluster-host is {own.cluster_host}, where prefill ranks on other hosts "
            "cannot send this rank its KV. Give an address of this host that they can reach."
        )


def _own_address(host: str) -> str:
    """Routers and leaders give this address to their peers, so it cannot be a wildcard."""
    remedy = "Give an address of this host that the other services can reach"
    try:
        address = look_up(host.strip("[]"))[0]
        with socket.socket(family_of(address)) as trial:
            trial.bind((address, 0))
    except OSError as error:
        cause = "no interface has that address" if error.errno == errno.EADDRNOTAVAIL else error.strerror
        raise StartupError(f"--cluster-host is {host}: {cause}. {remedy}.") from None
    if ipaddress.ip_address(address).is_unspecified:
        raise StartupError(f"--cluster-host is {host}, which names no one address. {remedy}.")
    return address


def _sources(flag: str, text: str, role: str) -> tuple[str, ...]:
    entries = [entry.strip() for entry in text.split(",")]
    return tuple(each if os.path.isabs(each) else _with_port(flag, each, CLUSTER_PORTS[role]) for each in entries)


def _with_port(flag: str, address: str, default_port: int) -> str:
    try:
        return join_address(*split_address(address, default_port))
    except ValueError as error:
        raise StartupError(f"{flag}: {error}.") from None
