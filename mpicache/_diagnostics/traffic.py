"""How much of what this rank communicated was in device arrays, in host arrays and in pickles."""

from typing import Any

from .methods import Family, family_of

_NOT_TRAFFIC = (Family.STAGE, Family.FILE, Family.LOCAL)


class Places:
    """The sizes of the arrays that one collective was given, on the host and on GPUs."""

    def __init__(self) -> None:
        self.host = self.device = 0

    def add(self, on_device: bool, nbytes: int) -> None:
        if on_device:
            self.device += nbytes
        else:
            self.host += nbytes


_places: dict[str, Places] = {}


def places_of(method: str) -> Places:
    return _places.setdefault(method, Places())


def divide(calls: dict[str, Any]) -> dict[str, int]:
    """The bytes of `calls` by where they were. Only a collective takes host arrays on another transport than native."""
    device = host = pickled = 0
    for method, transports in calls.items():
        if (family := family_of(method)) in _NOT_TRAFFIC:
            continue
        total = sum(each["bytes"] for each in transports.values())
        if (places := _places.get(method)) and places.host + places.device:
            on_host = total * places.host // (places.host + places.device)
        else:
            on_host = transports.get("native", {}).get("bytes", 0)
        device += total - on_host
        if family is Family.LOWERCASE:
            pickled += on_host
        else:
            host += on_host
    return {"device_bytes": device, "host_bytes": host, "pickled_bytes": pickled}
