"""Runs Heat's test_communication.py from the given folder, and fails on a GPU unless Heat passes its tensors to MPI."""

import os
import sys
import unittest

import heat

if os.environ["HEAT_TEST_USE_DEVICE"] == "gpu" and not heat.core.communication.GPU_AWARE_MPI:
    sys.exit("Heat was not told that MPI takes GPU arrays")
sys.path.insert(0, sys.argv[1])
# A rank that went on after a failure would be out of step with the others.
result = unittest.main("test_communication", argv=sys.argv[:1], failfast=True, exit=False).result
sys.exit(not (result.wasSuccessful() and result.testsRun))
