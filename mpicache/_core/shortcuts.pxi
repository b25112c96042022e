# Calls that the MPI library runs by itself. If no argument can involve a GPU, they go straight to mpi4py.

cdef enum:
    PARTS_LOOKED_AT = 64


@cython.final
cdef class Shortcut:
    """One of mpi4py's methods, the method of ours that takes any other arguments, and the counter of its calls."""

    cdef readonly str label
    cdef public object fallback
    cdef object native
    cdef Tally counter

    def __init__(self, label, native, fallback, counter):
        self.label, self.native, self.fallback, self.counter = label, native, fallback, counter

    cdef inline int count(self, int64_t nbytes) except -1:
        self.counter.count += 1
        self.counter.bytes += nbytes
        return 0

    cdef inline object recorded(self, tuple arguments, dict keywords, nbytes):
        entry = [self.label, nbytes, arguments[0]._engine.monitor, None]
        note(entry)
        try:
            return PyObject_Call(self.native, arguments, keywords)
        finally:
            entry[3] = "native"


cdef inline int64_t message_size(spec) except -2:
    """The bytes that a simple spec of a NumPy array names, or -1 for any other spec."""
    cdef Side side
    return side.nbytes if read_spec(None, &side, spec, False, 1, NULL) else -1


cdef int64_t array_size(spec) except -2:
    """The bytes of the NumPy array in a spec of any form, or -1 if it has none, or one derived datatype."""
    cdef Side side
    if type(spec) is list and len(spec):
        last = spec[len(spec) - 1]
        if type(last) is Datatype_type and element_of_datatype(last) is None:
            return -1
        spec = spec[0]
    return side.span if read_array(None, &side, spec, None, False) else -1


cdef int budget_after(value, int budget) except -2:
    """What is left of `budget` after one for each part of some plain data. -1 if it is more, or anything else."""
    kind = type(value)
    if value is None or kind is int or kind is float or kind is str or kind is bool or kind is bytes:
        return budget
    if kind is list or kind is tuple:
        for item in value:
            budget = budget_after(item, budget - 1) if budget > 0 else -1
            if budget < 0:
                return -1
        return budget
    if kind is dict:
        for key, item in (<dict>value).items():
            budget = budget_after(key, budget - 1) if budget > 0 else -1
            budget = budget_after(item, budget - 1) if budget > 0 else -1
            if budget < 0:
                return -1
        return budget
    if kind is cnp.ndarray:
        return budget if cnp.PyArray_ISNUMBER(value) else -1
    return budget if kind is complex or isinstance(value, cnp.number) and kind.__module__ == "numpy" else -1


def message(Shortcut method, int receives_at=0):
    """A message on a buffer. Sendrecv has a second one, at this position or by its name."""

    def call(*arguments, **keywords):
        cdef int64_t nbytes = message_size(arguments[1]) if len(arguments) > 1 else -1
        if receives_at and nbytes >= 0:
            if message_size(arguments[receives_at] if len(arguments) > receives_at else keywords.get("recvbuf")) < 0:
                nbytes = -1
        if nbytes < 0:
            return PyObject_Call(method.fallback, arguments, keywords)
        method.count(nbytes)
        return PyObject_Call(method.native, arguments, keywords)

    return call


def unplanned(Shortcut method):
    """A blocking collective on two buffers that the library always runs."""

    def call(*arguments, **keywords):
        cdef int64_t sent = -1, received = -1
        if len(arguments) == 3 and not keywords:
            sent, received = array_size(arguments[1]), array_size(arguments[2])
        if sent < 0 or received < 0:
            return PyObject_Call(method.fallback, arguments, keywords)
        method.recorded(arguments, keywords, max(sent, received))
        method.count(max(sent, received))

    return call


def on_object(Shortcut method, bint is_collective, int buffer_at=0):
    """A lowercase method that pickles its first argument, and may have a buffer for a pickle that it receives."""

    def call(*arguments, **keywords):
        if len(arguments) < 2 or budget_after(arguments[1], PARTS_LOOKED_AT) < 0 or (
            buffer_at and (arguments[buffer_at] if len(arguments) > buffer_at else keywords.get("recvbuf")) is not None
        ):
            return PyObject_Call(method.fallback, arguments, keywords)
        if is_collective:
            return method.recorded(arguments, keywords, None)
        return PyObject_Call(method.native, arguments, keywords)

    return call


def barrier(Shortcut method):
    def call(*arguments, **keywords):
        if len(arguments) != 1 or keywords or arguments[0]._engine.early_calls:
            return PyObject_Call(method.fallback, arguments, keywords)
        return method.recorded(arguments, keywords, None)

    return call


def on_list(native, fallback, list always):
    """A test or a wait on a list of requests, for `classmethod`. Unless `always` has items, only ours need `fallback`."""

    def call(cls, *arguments, **keywords):
        if not always and len(arguments) and type(arguments[0]) is list:
            for request in <list>arguments[0]:
                if PyObject_TypeCheck(request, <PyTypeObject *>new_request):
                    break
            else:
                return PyObject_Call(native, arguments, keywords)
        return fallback(cls, *arguments, **keywords)

    return call
