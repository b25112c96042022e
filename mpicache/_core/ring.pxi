# A communicator's ring, as Python sees it.

cdef set busy_rings = set()  # Those that have requests pending, and the channels that have.
cdef list aborted_ops = []
# Other ranks may still write to the arrays of a call that has not ended, also while Python shuts down.
Py_INCREF(aborted_ops)
cdef bint names_are_gone = False, threads_run = False
cdef object start_threads = None, at_shutdown = None


def ring_size(int ranks, uint64_t slots, uint64_t capacity):
    """The bytes of shared memory that a ring takes."""
    return PREAMBLE + ranks * stride_of(slots, capacity)


cdef State *new_state() except NULL:
    cdef State *state = all_states
    while state and state.in_use:
        state = state.next
    if not state:
        state = <State *>calloc(1, sizeof(State))
        if not state:
            raise MemoryError
        state.next = all_states
        store_pointer(<void **>&all_states, state)
    state.in_use = True
    state.next_number = state.reusable = state.head = 0
    memset(&state.limits, 0, sizeof(Limits))
    return state


@cython.final
@cython.no_gc_clear
cdef class Ring:
    """This rank's end of a ring of slots, in zeroed memory that all the ranks have mapped.

    `slots` is a power of two, and `capacity` is at least twice the longest payload. What takes a decision or cannot be
    done here is asked of `policy`, which _engine/slots implements.
    """

    cdef State *state
    cdef readonly object policy, monitor
    cdef public bint takes_requests, has_exports
    cdef bint root_has_left
    cdef uint64_t explained[3]  # For each route that is counted here, the methods that the log has been told of.
    cdef object live
    cdef readonly Executor executor

    def __init__(self, uint64_t address, int rank, int size, uint64_t slots, uint64_t capacity, uint64_t comm,
                 bint crowded, policy):
        self.state = new_state()
        self.state.base, self.state.rank, self.state.size, self.state.comm = <char *>address, rank, size, <intptr_t>comm
        self.state.slots, self.state.capacity, self.state.stride = slots, capacity, stride_of(slots, capacity)
        self.state.everyone = (bit(size - 1) - 1) << 1 | 1
        self.state.limits.crowded = crowded
        self.policy, self.monitor, self.live = policy, policy.monitor, deque()

    def configure(self, policy, registrations, processes, **limits):
        self.state.limits = {**limits, "crowded": self.state.limits.crowded}
        for rank, process in enumerate(processes):
            self.state.processes[rank] = process
        self.policy = policy
        self.executor = Executor(self, registrations)

    def close(self):
        """After `drain`. Returns whether the memory may be unmapped, which it may not under an aborted call."""
        if self.state.first or self.state.handed:
            return False
        self.reap()
        # The progress thread may be about to look.
        while not try_lock(&self.state.turn):
            with nogil:
                sched_yield()
        self.state.in_use = False
        store_release(&self.state.turn, 0)
        self.policy = self.executor = None
        return True

    def drain(self, bint leavers_too=True):
        """Wait until every request has ended or has been handed over. Those that may leave never are."""
        cdef Op op
        for op in list(self.live) if self.live else ():
            if not load_acquire(&op.call.done) and (leavers_too or not op.call.header.flags & MAY_LEAVE):
                self.wait(op)
        self.reap()

    def allgather(self, const uint8_t[::1] data):
        """Everyone's bytes, joined. All must give the same number of them, which has to fit in a payload."""
        cdef Op op = self.of_bytes(ALLGATHER, data)
        joined = op.described = PyBytes_FromStringAndSize(NULL, op.call.outgoing * self.state.size)
        op.call.header.room, op.call.recv.address = op.call.outgoing, <uint64_t>PyBytes_AS_STRING(joined)
        self.run(op)
        return joined

    def refusal(self, bytes why):
        """A call that tells the others why this rank takes no part in theirs."""
        cdef Op op = self.of_bytes(OPAQUE, why)
        op.call.header.flags |= REFUSED | MAY_LEAVE
        return op

    cdef Op of_bytes(self, int pattern, const uint8_t[::1] data):
        cdef Op op = self.new_op(None)
        op.arguments, op.call.header.pattern, op.call.header.flags = data, pattern, INLINE
        op.call.outgoing = op.call.header.sent = data.shape[0]
        op.call.send.address = <uint64_t>&data[0]
        return op

    cdef inline Op new_op(self, Method method):
        cdef Op op = Op.__new__(Op)
        op.ring, op.method, op.call.op, op.call.header.root = self, method, <PyObject *>op, -1
        if method is not None:
            op.call.header.pattern, op.call.header.kind = method.pattern, method.kind
        return op

    def describe(self, Method method, call, int op, int type, int flags, bint may_leave):
        """The Op for a _calls.Call, or with None for a call of which only the kind is compared."""
        cdef Op made = self.new_op(method)
        made.call.header.op, made.call.header.type, made.call.header.flags = op, type, flags
        if call is not None:
            read_call(made, call, may_leave)
        return made

    cpdef run(self, Op op):
        """Make a blocking call. If its route is LIBRARY or later, the caller goes on with it."""
        enqueue(self.state, &op.call)
        if not finishes_at_once(self.state, &op.call):
            self.wait(op)
        op.settle()
        if busy_rings:
            self.reap()
        if self.executor is not None:
            self.executor.look_for_frees()
        if op.gpu is not None and open_channels:
            tidy_channels()
        if op.failure is not None:
            error, op.failure = op.failure, None
            raise error

    cpdef start(self, Op op, uint64_t handle):
        """Start a call. Unless `handle` is 0, MPI writes the handle of its request there."""
        if handle:
            op.call.completion = new_completion()
            start_request(op.call.completion, <void *>handle)
        op.call.is_request, op.call.is_followed = True, op.follower is not None
        op.call.header.has_no_thread = not has_threads()
        op.call.header.flags |= NONBLOCKING
        if self.live:
            self.reap()
        if not self.live:
            busy_rings.add(self)
            store_release(&self.state.attended, True)
        self.live.append(op)
        fetch_add(&self.state.requests, 1)
        fetch_add(&all_requests, 1)
        enqueue(self.state, &op.call)
        wake_thread()
        if op.call.header.has_no_thread:
            self.poll(THREAD_PATIENCE)

    cdef int wait(self, Op op) except -1:
        try:
            while not self.pursue(op):
                if not names_are_gone:
                    self.policy.wait(op)
        except BaseException as error:
            # A request goes on by itself, and may be waited for again.
            if not (op.call.is_request or load_acquire(&op.call.done)):
                aborted_ops.append(op)
                compare_and_swap(&(<Preamble *>self.state.base).abandoned, 0, op.call.number + 1)
                self.policy.abort(op, error)
            raise
        return 0

    cdef bint pursue(self, Op op) except -1:
        cdef int64_t since = 0
        cdef int spins = 0
        cdef bint for_python, patient = True
        while True:
            with nogil:
                if spins:
                    patient = relax(self.state, &spins, &since, WAIT_NS)
                for_python = patient and spin(self.state, &op.call, &since, WAIT_NS)
            if not for_python:
                return load_acquire(&op.call.done)
            self.attend(WAITER_PATIENCE)
            if load_acquire(&op.call.done):
                return True
            spins += 1

    cdef int poll(self, int64_t patience) except -1:
        cdef int report = 0
        with nogil:
            if try_lock(&self.state.turn):
                report = advance(self.state, patience)
                store_release(&self.state.turn, 0)
        if report & NEEDS_PYTHON:
            self.attend(patience)
        return self.reap()

    cdef int attend(self, int64_t patience) except -1:
        """Do what needs the GIL: launch the kernels that are due, and resolve the calls that Python takes over."""
        cdef Call *call
        cdef Op op
        cdef int report
        if at_shutdown is not None:
            at_shutdown()
        if not try_lock(&self.state.turn):
            return 0
        try:
            if self.executor is not None:
                self.executor.launch(patience)
            with nogil:
                report = advance(self.state, patience)
            call = <Call *>load_pointer(<void **>&self.state.first) if report & NEEDS_PYTHON else NULL
            while call and load_acquire(&call.stage) != QUEUED:
                op, call = <Op>call.op, <Call *>load_pointer(<void **>&call.next)
                if is_for_python(self.state, &op.call) and ends_in_python(&op.call):
                    self.resolve(op)
        finally:
            store_release(&self.state.turn, 0)
        return 0

    cdef int resolve(self, Op op) except -1:
        if op.call.is_request and op.call.route >= LIBRARY and not op.call.header.has_no_thread:
            op.hand_over()
        try:
            self.policy.resolve(op)
        except BaseException as error:
            op.error = error
        release(self.state, &op.call)
        try:
            if op.task is None:
                op.end()
        finally:
            store_release(&op.call.done, True)
        return 0

    cdef int reap(self) except -1:
        cdef Op op
        while self.live:
            op = self.live[0]
            if not load_acquire(&op.call.done):
                return 0
            self.live.popleft()
            if not self.live:
                busy_rings.discard(self)
            op.settle()
        return 0


def advance_all(bint in_background=False, bint channels_too=True):
    """Move the requests of every ring and channel on. Returns whether any remain, on a communicator that can still be used."""
    cdef Ring ring
    cdef bint remain = False
    for each in list(busy_rings) if busy_rings else ():
        if type(each) is Channel:
            remain |= channels_too and (<Channel>each).poll(in_background)
            continue
        ring = each
        if ring.live and ring.monitor.failure is None:
            ring.poll(THREAD_PATIENCE if in_background else WAITER_PATIENCE)
            remain |= len(ring.live) > 0
    return remain


cpdef bint has_threads() except -1:
    """Whether the progress threads run. It starts them if it can."""
    if not (threads_run or names_are_gone):
        start_threads()
    return threads_run


def set_threads_run(bint running):
    global threads_run
    threads_run = running
