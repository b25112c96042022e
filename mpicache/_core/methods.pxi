# The methods of a communicator that start in C.

cdef enum:
    BCAST_PATIENCE = 250_000_000

cdef object note, new_request, persistent_type, address_of, deliver_signals = None
cdef list for_every_request = []


def connect(*, in_place, sum_op, datatype_type, inspect, element, host, ops, dtypes, record,
            request_type, persistent_request_type, addressof, summary, timers, threads, set rings, list patched_waits):
    """Hand over the Python objects that calls use. `dtypes` has the Elements of NumPy's common types."""
    global IN_PLACE_BUFFER, Op_type, Datatype_type, inspect_array, find_element, host_device
    global note, new_request, persistent_type, address_of, summarize, clocks, start_threads, busy_rings, for_every_request
    IN_PLACE_BUFFER, Op_type, Datatype_type = in_place, type(sum_op), datatype_type
    inspect_array, find_element, host_device = inspect, element, host
    note, new_request, address_of, summarize, clocks, start_threads = record, request_type, addressof, summary, timers, threads
    busy_rings, for_every_request, persistent_type = rings, patched_waits, persistent_request_type
    Py_INCREF(rings)  # As aborted_ops.
    for operation, code in ops:
        op_handles[<int>code] = handle_of(operation)
    for number, each in dtypes.items():
        numpy_elements[number] = each


def in_call():
    """Whether this thread is inside a compiled method, which has no frame."""
    return calls_in_progress > 0


def deliver_on_return(deliver):
    """Have `deliver` called when this thread's compiled method returns."""
    global deliver_signals, signal_is_held
    deliver_signals, signal_is_held = deliver, True


def before_each_call(action):
    """At exit. `action` prepares for a finalizer's call, and returns whether our modules have lost their names."""
    global at_shutdown
    at_shutdown = action


cdef inline bint may_use_names() except -1:
    """Whether our Python code can still run. In a finalizer this makes it ready to."""
    global names_are_gone
    if at_shutdown is not None:
        names_are_gone = at_shutdown()
    return not names_are_gone


cdef inline int enter_call() except -1:
    global calls_in_progress
    may_use_names()
    calls_in_progress += 1
    return 0


cdef inline int leave_call() except -1:
    global calls_in_progress, signal_is_held
    calls_in_progress -= 1
    if signal_is_held and not calls_in_progress:
        signal_is_held = False
        deliver_signals()
    return 0


cdef bint wait_for_producers(Op op, Side *send, Side *recv) except -1:
    """Wait for this rank's work on its arrays. False if that fails, or if a request would have to wait."""
    cdef Ring ring = op.ring
    cdef bint whole = ring.state.limits.sync_device, requests = op.method.nonblocking
    cdef Side *side
    cdef void *seen = CURRENT_STREAM
    cdef void *current = CURRENT_STREAM
    cdef int index, status = 0
    cdef int64_t begun = now_ns() if clocks.running else 0
    ring.monitor.on_gpu = True
    try:
        for index in range(2 if requests or not whole else 0):
            side = recv if index else send
            if not (side.gpu and side.nbytes):
                continue
            if not side.names_stream:
                whole = True
                continue
            if side.stream == CURRENT_STREAM:
                if current == CURRENT_STREAM:
                    current = <void *><uint64_t>op.gpu.device.current_stream()
                side.stream = current
            if side.stream != seen:
                seen = side.stream
                if requests and not op.gpu.is_idle(seen):
                    return False
                if not (requests or whole):
                    status = status or op.gpu.wait(False, seen)
        status = status or (whole and op.gpu.wait(True, NULL))
    finally:
        ring.monitor.on_gpu = False
    if begun:
        clocks.own_kernels += (now_ns() - begun) * 1e-9
    return not status


cdef tuple bind(tuple parameters, tuple defaults, PyObject **stream, PyObject **given, Py_ssize_t count, PyObject *names):
    """All of a call's arguments by position, or None if Python has to bind them. `stream` is NULL if it takes none."""
    cdef PyObject *values[7]
    cdef Py_ssize_t index, at, size = len(parameters)
    if count > size:
        return None
    for at in range(size):
        values[at] = given[at] if at < count else PyTuple_GET_ITEM(defaults, at)
    for index in range(len(<tuple>names) if names else 0):
        name = (<tuple>names)[index]
        for at in range(count, size):
            if name == parameters[at]:
                values[at] = given[count + index]
                break
        else:
            if stream == NULL or name != "stream":
                return None
            stream[0] = given[count + index]
    bound = PyTuple_New(size)
    for at in range(size):
        Py_INCREF(<object>values[at])
        PyTuple_SET_ITEM(bound, at, <object>values[at])
    return bound


cdef Op read_arguments(Ring ring, Method method, tuple arguments, Side *send, Side *recv):
    """The Op for a call, or None if Python has to read it."""
    cdef Py_ssize_t last = len(arguments) - 1
    cdef int64_t root = natural(arguments[last]) if method.rooted else 0
    cdef Op op
    if not 0 <= root < ring.state.size or arguments[0] is ... or arguments[method.buffers - 1] is ...:
        return None
    op = ring.new_op(method)
    if method.rooted:
        op.call.header.root = root
    if method.reduces:
        op.call.header.op = code_of_op(arguments[last - method.rooted])
    recvcounts = arguments[2] if method.counted and method.reduces else None
    memset(send, 0, sizeof(Side))
    memset(recv, 0, sizeof(Side))
    if not read_buffers(op, send, recv, arguments[0], arguments[method.buffers - 1], recvcounts):
        return None
    if not (ring.state.limits.uneven_have_record if method.uneven else op.nbytes > ring.state.limits.library_up_to):
        return None
    lay_out(op, send, recv)
    return op


cdef bint suits_gpu(Op op) except -1:
    """Whether a call on a GPU can go on from here. Python stages the small one-way calls, so that senders can leave.

    A blocking Bcast is too common for that. Its root leaves only if the others are not all about to come with GPU
    arrays, and they take whichever it does.
    """
    cdef State *ring = op.ring.state
    cdef bint come
    if not is_one_way(op.method.pattern) or ring.limits.leave_up_to < 0:
        return True
    if not (ring.limits.uneven_leave if op.method.uneven else op.nbytes <= ring.limits.lenient_up_to):
        return True
    if op.method.pattern != BCAST or op.method.nonblocking or not ring.limits.kernels:
        return False
    if op.call.header.root != ring.rank:
        op.call.takes_upload = True
        return True
    if op.ring.root_has_left:
        return False
    cdef int64_t begun = now_ns()
    with nogil:
        come = others_come_on_gpus(ring, BCAST_PATIENCE)
    op.ring.root_has_left = now_ns() - begun >= BCAST_PATIENCE
    return come


cdef object snapshot(value, bint is_array):
    """A copy of a buffer spec's lists, which the program may change while a request is pending."""
    if type(value) is list or type(value) is tuple:
        if len(value) and type(value[0]) is int:
            return value[:]
        return type(value)([snapshot(item, is_array and index == 0) for index, item in enumerate(value)])
    return value.copy() if type(value) is cnp.ndarray and not is_array else value


cdef tuple read_stream(Ring ring, stream):
    """A stream's GPU and handle, or None if Python has to make the call. Here another thread may queue the work."""
    cdef tuple found = ring.policy.stream_of(stream)
    cdef uint64_t handle = found[1]
    cdef int is_captured = False
    # The legacy default stream cannot be captured, and asking fails while another stream is.
    if handle > PER_THREAD_STREAM and ring.executor.gpu_of(found[0]).driver.is_capturing(<void *>handle, &is_captured):
        return None
    return None if is_captured or handle == PER_THREAD_STREAM else found


cdef bint signal_ready(Op op, tuple found) except -1:
    """Put a call on the stream that was `found`, and queue its first signal. False if Python has to make it."""
    cdef Gpu gpu = op.gpu
    cdef Call *call = &op.call
    cdef int status
    if gpu is None or call.header.flags & (ON_GPU | ODD) != ON_GPU:
        return False
    if found[0] is not gpu.device:
        return False
    if gpu.flags is None:
        mapped = op.ring.policy.flags_on(gpu.device)
        if mapped is None:
            return False
        for rank, page in enumerate(mapped[1]):
            gpu.pages[<int>rank] = page
        gpu.flags = mapped[0]
    call.driver, call.stream, call.pages = &gpu.driver, <void *><uint64_t>found[1], gpu.pages
    call.ticket = gpu.flags.take()
    with nogil:
        entered = enter_context(call.driver)
        status = queue_signal(op.ring.state, call, call.ticket)
        leave_context(call.driver, entered)
    if status:
        gpu.flags.cancel(call.ticket)
        return False
    call.header.flags |= STREAM
    op.stream = found
    return True


cdef object call_in_ring(Ring ring, Method method, tuple arguments, stream):
    """Make a call and return its result, or return `ring` if Python has to make it."""
    cdef Side send, recv
    cdef Op op
    cdef Py_ssize_t index
    if ring.monitor.failure is not None or (method.nonblocking and not ring.takes_requests):
        return ring
    try:
        # First, as exporting an array could ruin a capture.
        if stream is not None:
            stream = None if names_are_gone else read_stream(ring, stream)
            if stream is None:
                return ring
        op = read_arguments(ring, method, arguments, &send, &recv)
        if op is None:
            return ring
        place(op, &send, &recv, True)
        if stream is not None and not signal_ready(op, stream):
            return ring
    except Exception:
        return ring
    if op.gpu is not None and stream is None and (op.call.header.flags & (ON_GPU | ODD) != ON_GPU or not suits_gpu(op)):
        return ring
    if method.nonblocking and not (has_threads() or names_are_gone or op.call.header.flags & MAY_LEAVE):
        return ring
    cdef list entry = [method.label, op, ring.monitor, None]
    if op.gpu is not None and method.nonblocking and not wait_for_producers(op, &send, &recv):
        return ring
    op.entry, op.arguments, op.counts = entry, arguments, True
    note(entry)
    if method.nonblocking:
        for index in range(len(arguments)):
            if type(arguments[index]) is list or type(arguments[index]) is tuple or index == 2 and op.call.tables:
                op.arguments = tuple([snapshot(each, at < method.buffers) for at, each in enumerate(arguments)])
                break
        request = new_request()
        request._task = op
        ring.start(op, address_of(request))
        return request
    if op.gpu is not None and stream is None and not wait_for_producers(op, &send, &recv):
        entry[3], op.entry, op.arguments = "failed", None, None
        return ring
    ring.run(op)
    if op.call.wait_status:
        raise RuntimeError(op.gpu.describe_error(op.call.wait_status))
    if op.call.route >= LIBRARY:
        try:
            ring.policy.go_on(op)
        finally:
            op.arguments = op.entry = None
    return None


cdef object call_collective(Method method, PyObject **given, Py_ssize_t count, PyObject *names):
    cdef PyObject *stream = <PyObject *>None
    cdef PyObject **takes_stream = NULL if method.nonblocking else &stream
    enter_call()
    try:
        ring = (<object>given[0])._engine.ring if count else None
        arguments = None
        if ring is not None:
            arguments = bind(method.names, method.defaults, takes_stream, given + 1, count - 1, names)
        if arguments is not None:
            result = call_in_ring(<Ring?>ring, method, arguments, <object>stream)
            if result is not ring:
                return result
        return vectorcall(method.fallback, given, count, names)
    finally:
        leave_call()


def collective(Method method):
    """The compiled form of a collective on buffers."""
    return new_method(<void *>call_collective, method)
