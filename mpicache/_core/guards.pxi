# mpi4py's own sends, receives and probes. They must keep their place in MPI's order, behind the transfers that it does
# not know of yet, and a transfer must keep its place behind them.

cdef enum:
    FEW_REQUESTS = 8
    MAX_ORPHANS = 256
    UNREADABLE = -(1 << 30)


@cython.final
@cython.freelist(16)
cdef class Posted:
    """One of mpi4py's requests that may receive a message, or a persistent one that may send."""

    cdef object request
    cdef intptr_t comm
    cdef int peer, tag


cdef list posted_receives = [], persistent_sends = []
cdef Py_ssize_t prune_at = FEW_REQUESTS
cdef set orphans = set()  # The envelopes of receives that the program has dropped, and may have copies of.
cdef intptr_t latest_comm = 0
cdef Channel latest_channel = None
cdef bint has_latest = False
cdef object Comm_type


cdef inline void forget_latest_channel() noexcept:
    global has_latest, latest_channel
    has_latest, latest_channel = False, None


cpdef Channel channel_of(comm):
    """The channel of any object for a communicator, or None."""
    global latest_comm, latest_channel, has_latest
    if not channels or not PyObject_TypeCheck(comm, <PyTypeObject *>Comm_type):
        return None
    if not has_latest or latest_comm != handle_of(comm):
        latest_comm, has_latest = handle_of(comm), True
        latest_channel = channels.get(latest_comm)
    return latest_channel


cdef int prune(list requests) except -1:
    """Drop those that have ended. A dropped one is let go of, as it may own its buffer."""
    global prune_at
    cdef Posted each
    cdef list kept = [], gone = []
    for each in requests:
        if handle_of(each.request) == mpi.null_request:
            gone.append(each)
        elif reference_count(<PyObject *>each.request) > 1:
            kept.append(each)
        else:
            gone.append(each)
            if requests is posted_receives:
                orphans.add((each.comm, each.peer, each.tag))
    # No finalizer runs, and so no other thread, until `gone` goes.
    requests[:] = kept
    if len(orphans) > MAX_ORPHANS:
        whole = {(comm, mpi.any_source, mpi.any_tag) for comm, _, _ in orphans}
        orphans.clear()
        orphans.update(whole)
    prune_at = FEW_REQUESTS + 2 * max(len(posted_receives), len(persistent_sends))
    return 0


cdef int forget_requests(intptr_t comm) except -1:
    """The handle of a communicator is about to become free for another."""
    posted_receives[:] = [each for each in posted_receives if (<Posted>each).comm != comm]
    orphans.difference_update([each for each in orphans if each[0] == comm])
    return 0


cdef bint has_competitor(intptr_t comm, int source, int tag) except -1:
    """Whether one of mpi4py's receives may be waiting for a message that a new receive could match."""
    cdef Posted each
    for each in posted_receives:
        if each.comm == comm and compete(each.peer, each.tag, source, tag) and handle_of(each.request) != mpi.null_request:
            return True
    if orphans:
        for other_comm, other_source, other_tag in orphans:
            if other_comm == comm and compete(other_source, other_tag, source, tag):
                return True
    return False


def before_free(request):
    """Before mpi4py frees a request of its own. A receive that is pending stays so."""
    cdef Posted each
    for each in list(posted_receives) if isinstance(request, new_request.__base__) else ():
        if handle_of(each.request) == handle_of(request) != mpi.null_request and not request.Get_status():
            orphans.add((each.comm, each.peer, each.tag))


def before_start(request):
    """Before mpi4py starts a persistent request of its own."""
    cdef Posted each
    for each in list(persistent_sends) if load_acquire(&all_transfers) and isinstance(request, new_request.__base__) else ():
        if handle_of(each.request) == handle_of(request) and each.comm in channels:
            (<Channel>channels[each.comm]).await_sends(each.peer)


@cython.final
cdef class Guard:
    """One of mpi4py's functions, with the positions of its arguments. Those that it lacks are at 0."""

    cdef object native, beside_channel, tag_name
    cdef Py_ssize_t comm_at, dest_at, source_at, tag_at
    cdef bint blocks, gives_request, is_persistent

    def __init__(self, native, beside_channel, parameters, comm_type, bint blocks, bint gives_request, bint is_persistent):
        """`beside_channel` stands in for `native` on a communicator that has one."""
        global Comm_type
        self.native, self.beside_channel, Comm_type = native, beside_channel, comm_type
        self.blocks, self.gives_request, self.is_persistent = blocks, gives_request, is_persistent
        self.tag_name = "recvtag" if "recvtag" in parameters else "tag"
        self.comm_at, self.dest_at, self.source_at, self.tag_at = (
            parameters.index(name) if name in parameters else 0 for name in ("comm", "dest", "source", self.tag_name)
        )


cdef inline object argument(PyObject **given, Py_ssize_t count, PyObject *names, Py_ssize_t at, name):
    """An Ellipsis if it is not given."""
    if at < count:
        return <object>given[at]
    for at in range(len(<tuple>names) if names else 0):
        if (<tuple>names)[at] is name or (<tuple>names)[at] == name:
            return <object>given[count + at]
    return ...


cdef inline int number_in(value, int default) noexcept:
    if value is ...:
        return default
    try:
        return value
    except Exception:
        return UNREADABLE


cdef int remember(list requests, request, comm, int peer, int tag) except -1:
    cdef Posted posted = Posted.__new__(Posted)
    posted.request, posted.comm, posted.peer, posted.tag = request, handle_of(comm), peer, tag
    if len(requests) >= prune_at:
        prune(requests)
    requests.append(posted)
    return 0


cdef object guarded(Guard guard, PyObject **given, Py_ssize_t count, PyObject *names):
    cdef bint remembers = guard.gives_request and (guard.source_at or guard.is_persistent)
    cdef int dest = UNREADABLE, source = UNREADABLE, tag = 0
    if not (remembers or (channels and (guard.source_at or guard.beside_channel is not guard.native or load_acquire(&all_transfers)))):
        return vectorcall(guard.native, given, count, names)
    comm = argument(given, count, names, guard.comm_at, "comm")
    cdef Channel channel = channel_of(comm)
    if guard.dest_at:
        dest = number_in(argument(given, count, names, guard.dest_at, "dest"), UNREADABLE)
    if guard.source_at:
        source = number_in(argument(given, count, names, guard.source_at, "source"), mpi.any_source)
        tag = number_in(argument(given, count, names, guard.tag_at, guard.tag_name), mpi.any_tag)
    cdef bint receives = source != UNREADABLE and source != mpi.no_process
    if channel is not None and load_acquire(&channel.line.count):
        enter_call()
        try:
            if dest >= 0 and not guard.is_persistent:
                channel.await_sends(dest)
            if receives:
                channel.await_receives(source, tag)
            if guard.blocks:
                channel.await_downloads()
        finally:
            leave_call()
    if channel is not None and receives:
        listen(channel.line, source, tag_bits(tag), True)
        if not (guard.blocks or guard.gives_request) and channel.is_valid(source, tag, True):
            channel.await_offered(source, tag)
    result = vectorcall(guard.native if channel is None else guard.beside_channel, given, count, names)
    if remembers and (receives or guard.is_persistent and dest >= 0):
        remember(posted_receives if receives else persistent_sends, result, comm, source if receives else dest, tag)
    elif channel is not None and receives and guard.blocks and not has_competitor(channel.line.comm, source, tag):
        listen(channel.line, source, tag_bits(tag), False)
    return result


def guard(Guard described):
    """The compiled function that stands in for mpi4py's."""
    return new_method(<void *>guarded, described)
