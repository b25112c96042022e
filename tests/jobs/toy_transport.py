"""A transport in one module: every rank gathers all the host arrays, and combines them itself.

test_new_transport.py copies it into the package.
"""

import numpy as np

from .._calls import kinds
from .._device.base import ReduceCopy
from .._device.host import view
from .base import Transport
from .pipeline import perform


class Toy(Transport):
    kinds = (kinds.ALLREDUCE,)

    def unsupported(self, call, peers):
        return super().unsupported(call, peers) or (None if peers.on_host else "an array is on a GPU")

    def prepare(self, call, peers):
        return self._run

    def _run(self, call):
        control = self.context.control
        rows = np.empty((control.size, call.nbytes), np.uint8)
        control.comm.Allgather(view(call.send.address, call.nbytes, rows.dtype), rows)
        work = ReduceCopy([row.ctypes.data for row in rows], [call.recv.address], call.nbytes)
        perform(control, [call.device.prepare([work], call.reduction)])


TRANSPORT = Toy
