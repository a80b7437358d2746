"""HOST:PORT, taken apart, put together and looked up."""

import ipaddress
import re
import socket

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<name>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str, default_port: int = 0) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < (port := int(match["port"] or default_port)) < 65536:
        raise ValueError(f"{address!r} is no address. Write HOST or HOST:PORT, with an IPv6 host in brackets")
    return match["ipv6"] or match["name"], port


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def is_loopback(host: str, listening: bool = False) -> bool:
    """Whether connecting to this host, or `listening` on it, stays on this machine, going by its spelling alone."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return f".{host.lower()}".removesuffix(".").endswith(".localhost")
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or (address.is_unspecified and not listening)


def look_up(host: str) -> list[str]:
    """The host's IP addresses, of one family, or a machine that has both would count twice. It may block."""
    try:
        return [str(ipaddress.ip_address(host))]
    except ValueError:
        pass
    try:
        found = {str(each[4][0]) for each in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)}
    except UnicodeError:
        raise socket.gaierror(socket.EAI_NONAME, "Not a valid name") from None
    return sorted({each for each in found if ":" not in each} or found)
