"""Prints one library's rows of the table, and fails if its results differ. It takes: gpu|cpu NAME PLAIN RUN."""

import pickle
import sys
from pathlib import Path

import numpy as np

place, library, *files = sys.argv[1:]
plain, ours = (pickle.loads(Path(file).read_bytes()) for file in files)
failed = False
for name, expected in plain["cases"].items():
    found = ours["cases"][name]
    error = np.inf
    if found["result"].shape == expected["result"].shape:
        error = np.abs(found["result"] - expected["result"]).max() / np.abs(expected["result"]).max()
    # Written so that a NaN fails, as a result of all zeros gives one.
    verdict = "same" if error <= expected["tolerance"] else "**different**"
    if place == "gpu" and (plain["told"], ours["told"]) != (False, True):
        verdict += ", **but not switched by run**"
    failed |= verdict != "same"
    times = "| |"
    if expected["seconds"]:
        before, now = expected["seconds"], found["seconds"]
        times = f"{1e3 * before:.1f} | {1e3 * now:.1f} | {before / now:.2f}"
    print(f"| {library}: {name} | {times} | {verdict} ({error:.0e}) |")
sys.exit(failed)
