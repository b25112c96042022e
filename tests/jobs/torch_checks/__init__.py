"""Checks of the torch.distributed back end, which share one job because importing PyTorch takes seconds.

    PYTHONPATH=tests/jobs mpiexec -n 3 python -m torch_checks DEVICE [WORDS...]

DEVICE is cpu or cuda, and WORDS choose checks by their names. Every failure is printed, and the job goes on.
"""
