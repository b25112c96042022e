"""A few lines on one rank's statistics."""

from collections.abc import Iterator
from typing import Any

from .wording import counted, duration, percent, printable, size

_MOST = 5


def lines(document: dict[str, Any]) -> Iterator[str]:
    calls = [
        (document["seconds"].get(method, {}).get(transport, 0), each["count"], each["bytes"], method, transport)
        for method, transports in document["calls"].items()
        for transport, each in transports.items()
    ]
    yield (
        f"{counted(sum(call[1] for call in calls), 'call')} in {duration(document['duration'])}, "
        f"of which {duration(document['waited_seconds'] or 0)} waiting in collectives"
    )
    for seconds, count, nbytes, method, transport in sorted(calls, reverse=True)[:_MOST]:
        time = f", {duration(seconds)}" if seconds else ""
        yield f"{method} ({transport}): {counted(count, 'call')}, {size(nbytes)}{time}"
    if len(calls) > _MOST:
        yield f"and {counted(len(calls) - _MOST, 'more kind')} of call"
    for name, pool in document["pools"].items():
        if requests := pool["hits"] + pool["misses"]:
            rate = percent(pool["hits"] / requests)
            yield f"pool {name}: peak {size(pool['peak_bytes'])}, {counted(requests, 'request')}, {rate} hits"
    if fallbacks := document["fallbacks"]:
        most = max(fallbacks, key=lambda each: each["count"])
        total = counted(sum(each["count"] for each in fallbacks), "fallback")
        yield printable(f"{total}, most often {most['method']} ({most['transport']}): {most['reason']}")
