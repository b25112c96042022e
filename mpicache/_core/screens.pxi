# mpi4py's functions on buffers that no wrapped communicator has. Plain host data goes straight to them.

cdef enum:
    MAX_BUFFERS = 3

cdef object Array_type
from array import array as Array_type


@cython.final
cdef class Screen:
    """One of mpi4py's functions, with the positions and names of its buffers, and our function for any other call."""

    cdef object native, fallback, pending, checked_type
    cdef Tally counter
    cdef tuple names
    cdef Py_ssize_t at[MAX_BUFFERS]

    def __init__(self, native, fallback, places, counter, pending, checked_type):
        """While `pending` is not empty every call goes to `fallback`. A spec of `checked_type` is ours already."""
        if len(places) > MAX_BUFFERS:
            raise ValueError(f"a screen takes at most {MAX_BUFFERS} buffers")
        self.native, self.fallback, self.counter = native, fallback, counter
        self.pending, self.checked_type, self.names = pending, checked_type, tuple([name for _, name in places])
        for index, (at, _) in enumerate(places):
            self.at[<int>index] = at


cdef inline object array_in(spec):
    return spec[0] if (type(spec) is list or type(spec) is tuple) and len(spec) else spec


cdef inline bint is_host_data(array) noexcept:
    kind = type(array)
    return (
        kind is cnp.ndarray or array is None or array is ... or array is IN_PLACE_BUFFER or kind is bytes
        or kind is bytearray or kind is memoryview or kind is Array_type or kind is int
    )


cdef int64_t host_size(spec) except -2:
    """The bytes that a spec of host data names, which mpi4py has accepted. A finalizer may be the caller, so it looks
    no type up."""
    array = array_in(spec)
    kind = type(array)
    cdef int64_t itemsize = 1, count = -1
    if kind is cnp.ndarray or kind is memoryview or kind is Array_type:
        itemsize = array.itemsize
    elif not (kind is bytes or kind is bytearray):
        return 0
    if array is not spec and len(spec) > 1:
        count = natural(spec[1][0] if type(spec[1]) is tuple and spec[1] else spec[1])
        datatype = spec[len(spec) - 1]
        if count >= 0 and type(datatype) is Datatype_type and datatype:
            itemsize = datatype.size
    if count >= 0:
        return count * itemsize
    return array.nbytes if kind is cnp.ndarray or kind is memoryview else len(array) * itemsize


cdef object screened(Screen screen, PyObject **given, Py_ssize_t count, PyObject *names):
    cdef Py_ssize_t index
    if screen.pending:
        return vectorcall(screen.fallback, given, count, names)
    for index in range(len(screen.names)):
        spec = argument(given, count, names, screen.at[index], screen.names[index])
        if not (is_host_data(array_in(spec)) or type(spec) is screen.checked_type):
            return vectorcall(screen.fallback, given, count, names)
    result = vectorcall(screen.native, given, count, names)
    if screen.counter is not None:
        screen.counter.count += 1
        screen.counter.bytes += host_size(argument(given, count, names, screen.at[0], screen.names[0]))
    return result


def screen(Screen described):
    """The compiled function that stands in for mpi4py's."""
    return new_method(<void *>screened, described)
