"""`splitfill router`, `prefill` and `decode`: the command's own process becomes the service."""

import errno
import ipaddress
import os
import socket
from dataclasses import replace
from typing import NoReturn

from splitfill._addresses import family_of, join_address, look_up, split_address
from splitfill._hub import pinned
from splitfill._launch.child import MODULES, invocation
from splitfill.errors import StartupError
from splitfill.settings import CLUSTER_PORTS, Assignment, RoleSettings, Settings


def become(role: str, settings: Settings, own: RoleSettings) -> NoReturn:
    assignment = assignment_of(role, settings, own)
    command, environment = invocation(MODULES[role], replace(assignment, settings=pinned(settings)))
    os.execve(command[0], command, environment)


def assignment_of(role: str, settings: Settings, own: RoleSettings) -> Assignment:
    host = _own_address(own.cluster_host)
    if not (ipaddress.ip_address(host).is_loopback or settings.cluster_secret or settings.cluster_tls_cert):
        raise StartupError(
            f"Anyone who reaches {host} could use this service. Give every service the same "
            "SPLITFILL_CLUSTER_SECRET, or --cluster-tls-cert."
        )
    address = join_address(host, own.cluster_port or CLUSTER_PORTS[role])
    if role == "router":
        prefill = _sources("--prefill-workers", own.prefill_workers, "prefill")
        decode = () if own.decode_workers == "none" else _sources("--decode-workers", own.decode_workers, "decode")
        return Assignment(settings, address, prefill_addresses=prefill, decode_addresses=decode)
    if own.rank >= settings.cp:
        raise StartupError(f"--rank is {own.rank}, but --cp is {settings.cp}. Ranks count from 0 and stay below --cp.")
    if own.rank:
        address = _with_port("--leader", own.leader, own.cluster_port or CLUSTER_PORTS[role])
    health_address = join_address(host, own.health_port) if own.health_port else None
    return Assignment(settings, address, own.rank, health_address=health_address)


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
