"""Calls every function that mpi4py's type stubs give a buffer, on device arrays, under `mpicache run` on one rank.

It prints how each ended: served, which stats() must show; refused; or missing from the library.
"""

import ast
import json
import re
import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI

import mpicache
import places

BUFFER = re.compile(r"(?<![\w\[])(?<!, )Buf(fer|Spec\w?)\b")  # Not among the parameters of a callback.
GPU = places.gpu()
SELF = MPI.Intracomm(MPI.COMM_SELF)


def functions():
    stubs = ast.parse(Path(MPI.__file__).with_name("MPI.pyi").read_text())
    for owner in stubs, *(node for node in stubs.body if isinstance(node, ast.ClassDef)):
        for node in owner.body:
            if isinstance(node, ast.FunctionDef):
                parameters = [*node.args.posonlyargs, *node.args.args]
                types = {each.arg: ast.unparse(each.annotation) for each in parameters if each.annotation}
                if any(map(BUFFER.search, types.values())):
                    required = {each.arg for each in parameters[: len(parameters) - len(node.args.defaults)]}
                    yield getattr(owner, "name", "MPI"), node.name, types, required


def argument(function, name, annotation):
    if not BUFFER.search(annotation):
        known = {"comm": SELF, "datarep": "external32", "item": slice(0, 8), "partitions": 1, "buffers": []}
        return known.get(name, 0)
    blocks = 2 if "eighbor" in function and (name == "recvbuf" or "alltoall" in function) else 1
    array = GPU.put(np.ones(1 << 10 if function == "Attach_buffer" else blocks, "i8"))
    return [array, [1] * blocks, [0, 8][:blocks], [MPI.INT64_T] * blocks] if "BufSpecW" in annotation else array


def call(owner, function, types, required):
    """With all that must come before and after it."""
    arguments = [argument(function, *each) for each in types.items() if each[0] in required or BUFFER.search(each[1])]
    if function.lower().startswith(("sendrecv", "isendrecv")) and "replace" not in function:
        arguments.insert(2, 0)
    others = []
    if "dest" in types and "source" not in types:
        others.append(owner.Irecv(np.zeros(1, "i8")))
    elif "source" in types and "dest" not in types:
        others.append(owner.Isend(np.zeros(1, "i8"), 0))
    if function.endswith("_end"):
        getattr(owner, function.replace("_end", "_begin"))(*[0] * ("_at" in function), *arguments)
    try:
        result = getattr(owner, function)(*arguments)
    except NotImplementedError:
        for request in others:
            owner.Send(np.zeros(1, "i8"), 0) if "dest" in types else owner.Recv(np.zeros(1, "i8"))
            request.Wait()
        raise
    if isinstance(result, MPI.Prequest):
        result.Start()
    MPI.Request.Waitall([result, *others] if isinstance(result, MPI.Request) else others)
    if isinstance(result, MPI.Prequest):
        result.Free()
    if function.endswith("_begin"):
        getattr(owner, function.replace("_begin", "_end"))(arguments[-1])


def calls_on_devices():
    calls = mpicache.stats()["calls"].values()
    return sum(tally["count"] for each in calls for transport, tally in each.items() if transport != "native")


def message():
    SELF.Bsend(np.zeros(1, "i8"), 0)
    return SELF.Mprobe()


def outcome(owner, function, types, required):
    before = calls_on_devices()
    try:
        call(owner, function, types, required)
    except mpicache.UnsupportedError as error:
        return f"refused: {error}"
    except NotImplementedError:
        return "missing"
    return "served" if calls_on_devices() > before else "not seen"


def main(skipped):
    ring = MPI.COMM_SELF.Create_cart([1], [True])
    file = MPI.File.Open(SELF, "file", MPI.MODE_CREATE | MPI.MODE_RDWR)
    file.Write_at(0, bytes(4096))
    window = MPI.Win.Allocate(8, comm=SELF)
    window.Lock(0)
    # It stands in for the later calls of Attach_buffer, and serves the buffered sends.
    MPI.Attach_buffer(GPU.put(np.zeros(1 << 12)))
    owners = {
        **dict.fromkeys(("Comm", "Intracomm", "Topocomm"), lambda: [MPI.Cartcomm(ring), ring]),
        "File": lambda: [file],
        "Win": lambda: [window],
        "Datatype": lambda: [MPI.INT64_T],
        "Op": lambda: [MPI.SUM],
        "Message": lambda: [message()],
        "Pickle": lambda: [MPI.pickle],
        "buffer": lambda: [MPI.buffer.allocate(8)],
    }
    results = {}
    for owner, function, *parameters in functions():
        if (name := f"{owner}.{function}") not in skipped:
            print(name, file=sys.stderr, flush=True)
            results[name] = sorted({outcome(each, function, *parameters) for each in owners[owner]()})
    MPI.Detach_buffer()
    window.Unlock(0)
    window.Free(), file.Close(), ring.Free()
    print(json.dumps(results))


main(sys.argv[1:])
