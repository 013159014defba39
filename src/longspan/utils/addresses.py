"""Which addresses only this machine can reach."""

import ipaddress


def is_loopback(name: str) -> bool:
    """Whether `name` is "localhost" or a loopback IP address. Names are not resolved, since DNS cannot be trusted."""
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"
