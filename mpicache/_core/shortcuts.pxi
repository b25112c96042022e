# Calls that have no record in a ring. If no argument can involve a GPU, they go straight to mpi4py.

cdef enum:
    PARTS_LOOKED_AT = 64


@cython.final
cdef class Shortcut:
    """One of mpi4py's methods, the method of ours that takes any other arguments, and the counter of its calls."""

    cdef readonly str label
    cdef public object fallback
    cdef object native
    cdef Tally counter
    cdef Py_ssize_t recvbuf_at
    cdef Form form

    def __init__(self, label, native, fallback, counter=None, recvbuf_at=0, form=None):
        """`recvbuf_at` is the position of the argument of that name, if it matters. With a `form` a channel takes it."""
        self.label, self.native, self.fallback, self.counter = label, native, fallback, counter
        self.recvbuf_at, self.form = recvbuf_at, form

    cdef inline void count(self, int64_t nbytes) noexcept:
        self.counter.count += 1
        self.counter.bytes += nbytes

    cdef inline object recorded(self, engine, PyObject **arguments, Py_ssize_t count, PyObject *names, nbytes):
        cdef list entry = [self.label, nbytes, engine.monitor, None]
        note(entry)
        try:
            return vectorcall(self.native, arguments, count, names)
        finally:
            entry[3] = "native"

    cdef object recvbuf(self, PyObject **arguments, Py_ssize_t count, PyObject *names):
        if count > self.recvbuf_at:
            return <object>arguments[self.recvbuf_at]
        if names and "recvbuf" in <tuple>names:
            return <object>arguments[count + <Py_ssize_t>(<tuple>names).index("recvbuf")]


cpdef inline int64_t message_size(spec) except -2:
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


cdef object message(Shortcut method, PyObject **arguments, Py_ssize_t count, PyObject *names):
    """A message on a buffer, or with Sendrecv on two."""
    cdef int64_t nbytes = message_size(<object>arguments[1]) if count > 1 else -1
    if nbytes >= 0 and method.recvbuf_at and (
        message_size(method.recvbuf(arguments, count, names)) < 0 or (names and "stream" in <tuple>names)
    ):
        nbytes = -1
    if nbytes >= 0:
        method.count(nbytes)
        return vectorcall(method.native, arguments, count, names)
    return in_channel(method, arguments, count, names)


cdef object unplanned(Shortcut method, PyObject **arguments, Py_ssize_t count, PyObject *names):
    """A collective on two buffers that is made of messages: ours, or if there are no channels the library's."""
    cdef int64_t sent = -1, received = -1
    engine = (<object>arguments[0])._engine if count else None
    if engine is None or not engine.library_runs_unplanned:
        return in_channel(method, arguments, count, names)
    if count == 3 and not names and method.form.blocks:
        sent, received = array_size(<object>arguments[1]), array_size(<object>arguments[2])
    if sent < 0 or received < 0:
        return vectorcall(method.fallback, arguments, count, names)
    method.recorded(engine, arguments, count, names, max(sent, received))
    method.count(max(sent, received))


cdef object in_channel(Shortcut method, PyObject **arguments, Py_ssize_t count, PyObject *names):
    channel = channel_of(<object>arguments[0]) if count and method.form is not None else None
    if channel is None:
        return vectorcall(method.fallback, arguments, count, names)
    enter_call()
    try:
        result = call_in_channel(channel, method.form, arguments, count, names)
        return vectorcall(method.fallback, arguments, count, names) if result is channel else result
    finally:
        leave_call()


cdef object object_message(Shortcut method, PyObject **arguments, Py_ssize_t count, PyObject *names):
    """A lowercase send. That of `sendrecv` may come with a buffer for the pickle that it receives."""
    if count < 2 or budget_after(<object>arguments[1], PARTS_LOOKED_AT) < 0 or (
        method.recvbuf_at and method.recvbuf(arguments, count, names) is not None
    ):
        return vectorcall(method.fallback, arguments, count, names)
    return vectorcall(method.native, arguments, count, names)


cdef object object_receive(Shortcut method, PyObject **arguments, Py_ssize_t count, PyObject *names):
    if (count > 1 and <object>arguments[1] is not None) or (names and "buf" in <tuple>names):
        return vectorcall(method.fallback, arguments, count, names)
    return vectorcall(method.native, arguments, count, names)


cdef object object_collective(Shortcut method, PyObject **arguments, Py_ssize_t count, PyObject *names):
    if count < 2 or budget_after(<object>arguments[1], PARTS_LOOKED_AT) < 0:
        return vectorcall(method.fallback, arguments, count, names)
    return method.recorded((<object>arguments[0])._engine, arguments, count, names, None)


cdef object barrier(Shortcut method, PyObject **arguments, Py_ssize_t count, PyObject *names):
    engine = (<object>arguments[0])._engine if count else None
    if engine is not None and load_acquire(&all_transfers) and engine.channels is not None:
        (<Channel>engine.channels.program).await_downloads()
    if engine is None or engine.early_calls:
        return vectorcall(method.fallback, arguments, count, names)
    return method.recorded(engine, arguments, count, names, None)


cdef inline bint has_compiled_task(request) except -1:
    kind = type(request)
    return (kind is new_request or kind is persistent_type) and type(request._task) in (Op, Exchange)


cdef object on_list(Shortcut method, PyObject **arguments, Py_ssize_t count, PyObject *names):
    """A test or a wait on a list of requests, for `classmethod`."""
    cdef list tasks = []
    if count < 2 or type(<object>arguments[1]) is not list:
        return vectorcall(method.fallback, arguments, count, names)
    requests = <list>arguments[1]
    if at_shutdown is not None and at_shutdown():
        # Neither a thread nor `fallback` can finish them any more.
        for request in requests:
            if has_compiled_task(request):
                request._task.wait()
    if for_every_request:
        return vectorcall(method.fallback, arguments, count, names)
    for request in requests:
        if PyObject_TypeCheck(request, <PyTypeObject *>new_request):
            if method.label != "Waitall" or not has_compiled_task(request):
                return vectorcall(method.fallback, arguments, count, names)
            tasks.append(request._task)
    if not tasks:
        return vectorcall(method.native, arguments + 1, count - 1, names)
    enter_call()
    try:
        wait_for_all(tasks)
        return vectorcall(method.native, arguments + 1, count - 1, names)
    finally:
        leave_call()


cpdef wait_for_all(list tasks):
    """Sends come last, as a wait for a small one soon has it staged."""
    for task in tasks:
        if type(task) is not Exchange:
            task.wait()
        elif (<Exchange>task).group.open_receives:
            (<Exchange>task).wait()
    for task in tasks:
        if type(task) is Exchange:
            (<Exchange>task).wait()


cdef object wait(Shortcut method, PyObject **arguments, Py_ssize_t count, PyObject *names):
    """Request.Wait. Its `native` is Free, which saves the library's call back for the status."""
    if count != 1 or names or not has_compiled_task(<object>arguments[0]):
        return vectorcall(method.fallback, arguments, count, names)
    request = <object>arguments[0]
    if handle_of(request) == mpi.null_request:
        return vectorcall(method.fallback, arguments, count, names)
    enter_call()
    try:
        request._task.wait()
        if request._task.error is not None:
            return vectorcall(method.fallback, arguments, count, names)
        vectorcall(method.native, arguments, 1, NULL)
        return True
    finally:
        leave_call()


def shortcut(str kind, Shortcut method):
    """The compiled method whose body is the function of this name."""
    bodies = {
        "message": <size_t>message,
        "unplanned": <size_t>unplanned,
        "object_message": <size_t>object_message,
        "object_receive": <size_t>object_receive,
        "object_collective": <size_t>object_collective,
        "barrier": <size_t>barrier,
        "on_list": <size_t>on_list,
        "wait": <size_t>wait,
    }
    return new_method(<void *><size_t>bodies[kind], method)
