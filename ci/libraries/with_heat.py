"""Heat's resplit, a step of DataParallel and QR, timed. Then small operations that make its other kinds of call."""

import heat as ht
import numpy as np
import record
import torch

ht.use_device("gpu" if record.ON_GPU else "cpu")
comm, device = ht.MPI_WORLD, ht.get_device().torch_device
SIDE, WIDTH, ROWS = (4096, 2048, 1 << 16) if record.ON_GPU else (64, 32, 1 << 10)
synchronize = torch.cuda.synchronize if record.ON_GPU else lambda: None


def random(*shape, split=0, dtype="f8"):
    return ht.array(np.random.default_rng(shape).standard_normal(shape, dtype), split=split)


def resplit():
    matrix = random(SIDE, SIDE, dtype="f4")
    result, seconds = record.timed(lambda: ht.resplit(matrix, 1), synchronize, 9)
    record.case("resplit", result.numpy(), 0, seconds)


def data_parallel():
    layers = [each for _ in range(4) for each in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh())]
    network = torch.nn.Sequential(*layers).to(device)
    optimizer = ht.optim.DataParallelOptimizer(torch.optim.SGD(network.parameters(), lr=1e-3), blocking=True)
    parallel = ht.nn.DataParallel(network, comm, optimizer, blocking_parameter_updates=True)
    batch = random(64 * comm.size, WIDTH, dtype="f4").larray
    before = torch.nn.utils.parameters_to_vector(network.parameters()).detach()

    def step():
        optimizer.zero_grad()
        (parallel(batch) - batch).square().sum(1).mean().backward()
        optimizer.step()

    _, seconds = record.timed(step, synchronize, 9)
    # The parameters themselves move too little to show a wrong gradient.
    change = torch.nn.utils.parameters_to_vector(network.parameters()).detach() - before
    record.case("DataParallel step", change.cpu().numpy(), 1e-3, seconds)


def qr():
    matrix = random(ROWS, 128)
    (q, r), seconds = record.timed(lambda: ht.linalg.qr(matrix), synchronize, 9)
    record.case("QR", np.vstack([q.numpy(), r.numpy() / ROWS**0.5]), 1e-9, seconds)


def small_operations():
    rows, columns, cube = random(37, 22), random(37, 22, split=1), random(9, 10, 11, split=1)
    operations = {
        "resplit of a transpose": lambda: ht.resplit(rows.T, 0),
        "resplit of a slice": lambda: ht.resplit(cube[::2, :, 1:8], 2),
        "resplit to all": lambda: ht.resplit(cube, None),
        "reshape": lambda: ht.reshape(rows, (22, 37)),
        "concatenate": lambda: ht.concatenate([rows, rows[3:20].balance()]),
        "flip": lambda: ht.flip(columns, 1),
        "roll": lambda: ht.roll(rows, 13, 0),
        "diff": lambda: ht.diff(columns, axis=1),
        "sort": lambda: ht.sort(rows, 0)[0],
        "unique": lambda: ht.unique((3 * rows).astype(ht.int32), sorted=True),
        "sum": lambda: ht.sum(cube, 1),
        "max": lambda: ht.max(columns, 1),
        "argmin": lambda: ht.argmin(rows, 0),
        "any": lambda: ht.any(rows > 2, 0),
        "cumsum": lambda: ht.cumsum(rows, 0),
        "var": lambda: ht.var(rows, 0),
        "matmul of rows": lambda: rows @ ht.resplit(rows.T, 0),
        "matmul of columns": lambda: columns @ columns.T,
        "cdist": lambda: ht.spatial.cdist(rows, rows),
        "convolve": lambda: ht.convolve(random(101), random(5, split=None)),
        "fft": lambda: ht.fft.fft2(rows),
        "QR of columns": lambda: ht.linalg.qr(columns).R,
    }
    results = [operation().numpy().ravel() for operation in operations.values()]
    scaled = [each / np.abs(each).max() for each in (each.astype(complex) for each in results)]
    record.case(f"{len(operations)} small operations", np.concatenate(scaled), 1e-6)


for case in resplit, data_parallel, qr, small_operations:
    case()
record.save(ht.core.communication.GPU_AWARE_MPI)
