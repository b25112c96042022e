"""mpi4py's functions on buffers that no wrapped communicator has. Each takes a device array, or refuses it."""
