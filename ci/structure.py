"""Checks that no modules import each other in a cycle, and that no folder has too many. ci/lint runs it."""

import graphlib
import sys
from collections import Counter
from pathlib import Path

import grimp

MOST_MODULES = 20

graph = grimp.build_graph("mpicache", cache_dir=None)
imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
try:
    graphlib.TopologicalSorter(imports).prepare()
except graphlib.CycleError as error:
    sys.exit(f"a cycle of imports: {' <- '.join(error.args[1])}")

for folder, count in Counter(path.parent for path in Path("mpicache").rglob("*.py")).items():
    if count > MOST_MODULES:
        sys.exit(f"{folder} has {count} modules, and may have {MOST_MODULES}")
