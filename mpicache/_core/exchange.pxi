# The transfers of one call, as Python sees them.

@cython.final
cdef class Counted:
    """A method, with the counters of its calls."""

    cdef readonly str label
    cdef Tally direct, staged, native
    cdef bint is_explained

    def __init__(self, label, direct, staged, native):
        self.label, self.direct, self.staged, self.native = label, direct, staged, native


@cython.final
@cython.no_gc
cdef class Bounce:
    """A pinned block, which goes back to the cache when the last exchange that has a part of it lets go."""

    cdef object policy, device
    cdef uint64_t address

    def __dealloc__(self):
        if self.address and not names_are_gone:
            self.policy.free_bounce(self.device, self.address)


@cython.final
@cython.freelist(16)
cdef class Exchange:
    """A send, a receive, both, or all those of a collective. Behind a request it has the interface of a Task."""

    cdef Group group
    cdef Channel channel
    cdef Counted counted
    cdef Transfer *transfers
    cdef int count, room
    cdef public object request
    cdef public object keep, entry, follower
    """What owns the buffers, its entry in the flight recorder, and an object whose `end` gets its error or None."""
    cdef public int64_t nbytes
    """The size of a collective. A message's is what it moves."""
    cdef object events, bounces, failure
    cdef bint blocks, is_hurried, is_settled

    def __dealloc__(self):
        free(self.transfers)
        if self.group.completion:
            on_free(self.group.completion)

    cdef Transfer *add_transfer(self, int mode, int peer, int tag, uint64_t nbytes) noexcept:
        cdef Transfer *transfer = self.transfers + self.count
        self.count += 1
        transfer.mode, transfer.peer, transfer.tag, transfer.nbytes = mode, peer, tag, nbytes
        transfer.count, transfer.datatype = nbytes, mpi.byte
        return transfer

    def add(self, int mode, int peer, int tag, device, layout, uint64_t nbytes, int count, datatype):
        """Add a transfer. MPI gets `count` of `datatype`: on the host at the layout's address, and else packed."""
        if self.count == self.room:
            raise IndexError("the exchange is full")
        cdef Transfer *transfer = self.add_transfer(mode, peer, tag, nbytes)
        cdef Gpu gpu
        transfer.count, transfer.datatype = count, handle_of(datatype)
        if device is host_device:
            transfer.host = <char *><int64_t>layout.address
        else:
            gpu = self.channel.mappings.gpu_of(device)
            transfer.gpu = <PyObject *>gpu
            read_layout(&transfer.end.layout, layout)

    cpdef receives_nothing(self):
        """Give it the status of a receive from MPI.PROC_NULL."""
        describe_arrival(&self.group.completion.status, mpi.no_process, mpi.any_tag, 0)

    def start_copy(self, request, bint is_idle):
        """Start a new exchange with the one transfer of this, which is never started itself, and return it.

        Unless the GPU `is_idle` it waits for all of that, as the stream that was current at first says nothing now.
        """
        cdef Exchange made = self.channel.exchange(self.counted, 1)
        cdef Gpu gpu = <Gpu>self.transfers[0].gpu
        cdef int status
        made.transfers[0], made.count, made.keep = self.transfers[0], 1, self.keep
        if not is_idle:
            wait_for_own_kernels(self.channel.line, now_ns())
            status = gpu.wait(True, NULL)
            if status:
                raise RuntimeError(gpu.describe_error(status))
        made.start(request)
        return made

    cpdef bint overlaps(self):
        """Whether it receives into bytes that it sends, as far as that is plain to see. MPI forbids it, but staging
        allows it."""
        cdef Layout *target
        cdef Layout *source
        cdef int one, other
        for one in range(self.count):
            target = &self.transfers[one].end.layout
            for other in range(self.count if self.transfers[one].mode == RECEIVE and self.transfers[one].gpu else 0):
                source = &self.transfers[other].end.layout
                if self.transfers[other].mode != RECEIVE and self.transfers[other].gpu and overlap(
                    Block(target.address, target.run), Block(source.address, source.run)
                ):
                    return True
        return False

    def follow(self, event):
        """Before the start: the arrays of its receives are in use until this event."""
        cdef int index
        self.events = event
        for index in range(self.count):
            if self.transfers[index].mode == RECEIVE and self.transfers[index].gpu:
                self.transfers[index].event = <void *><uint64_t>event.handle

    cpdef run(self, status=None):
        """Make a blocking call."""
        self.blocks = True
        if self.is_all_on_host():
            with nogil:
                run_on_host(self.channel.line, self.transfers, self.count, &self.group)
            self.settle()
        else:
            self.channel.begin(self)
            self.wait()
        cdef int *fields
        if status is not None:
            # MPI leaves a single call's error field alone.
            fields = <int *><uint64_t>address_of(status)
            (<int *>&self.group.completion.status)[mpi.error_at] = fields[mpi.error_at]
            memcpy(fields, &self.group.completion.status, mpi.status_size)
        if self.group.completion.code:
            raise self.error

    cdef bint is_all_on_host(self) noexcept:
        """Whether it is a collective that nothing of the channel's has to do with."""
        cdef int index
        for index in range(self.count):
            if self.transfers[index].gpu:
                return False
        return self.channel.line.is_private and not (self.channel.line.is_closed or load_acquire(&self.channel.line.count))

    cpdef start(self, request):
        """Start it. Unless `request` is None, that gets the handle of its generalized request."""
        if request is not None:
            start_request(self.group.completion, address_in(request))
            self.group.has_request = True
        self.channel.begin(self)
        # The program may detach the buffer for it next.
        if self.count and self.transfers[0].mode == BUFFERED:
            self.wait()

    @property
    def done(self):
        return bool(load_acquire(&self.group.done))

    @property
    def error(self):
        if self.failure is None and self.group.completion.code:
            self.failure = self.channel.policy.error_of(self.group.completion.code, self.describe_failure())
        return self.failure

    @error.setter
    def error(self, error):
        self.failure = error
        set_error(self.group.completion, error)

    cdef object describe_failure(self):
        cdef int index
        for index in range(self.count if self.group.failure else 0):
            if self.transfers[index].gpu:
                return (<Gpu>self.transfers[index].gpu).describe_error(self.group.failure)

    def cancel(self):
        if self.entry is None:
            store_release(&self.group.completion.cancel_wanted, True)

    def test(self):
        if not load_acquire(&self.group.done):
            self.hurry()
            self.channel.poll(False)
        if not load_acquire(&self.group.done):
            with nogil:
                pause(self.channel.line, True)
            return False
        self.settle()
        return True

    cpdef wait(self):
        while not self.pursue():
            # As in mpi4py, a signal's handler does not end a blocking call.
            if not (self.blocks or names_are_gone):
                self.channel.policy.wait(self)
        self.settle()
        tidy_channels()

    cpdef hurry(self):
        """The program is waiting for it, and may count on MPI to complete a small send by itself."""
        if not (self.is_hurried or load_acquire(&self.group.open_receives)):
            with nogil:
                self.hurry_sends()

    cdef void hurry_sends(self) noexcept nogil:
        cdef Line *line = self.channel.line
        cdef int64_t now = now_ns()
        cdef int64_t patience = BLOCKED_PATIENCE if self.blocks and self.count == 1 else WAITED_FOR_PATIENCE
        cdef Transfer *send
        cdef int index
        self.is_hurried = True
        lock_line(line)
        for index in range(0 if line.is_private else self.count):
            send = self.transfers + index
            if send.mode == BUFFERED:
                hurry(send, now + short_patience(send), NOT_AWAITED)
            elif send.mode == STANDARD and send.nbytes <= MAYBE_EAGER:
                hurry(send, now + patience + send.nbytes // 8, NOT_AWAITED)
        store_release(&line.lock, 0)

    cpdef bint pursue(self) except -1:
        """Wait a little, and return whether it is done."""
        cdef Line *line = self.channel.line
        cdef int64_t since = 0, waited = 0
        cdef int report
        while not load_acquire(&self.group.done):
            if waited >= WAIT_NS:
                advance_all()
                return False
            with nogil:
                since, report = since or now_ns(), 0
                while not (report & (NEEDS_PYTHON | NEEDS_LAUNCH) or waited >= WAIT_NS):
                    if not (self.is_hurried or load_acquire(&self.group.open_receives)):
                        self.hurry_sends()
                    report = poll_line(line, False)
                    if load_acquire(&self.group.done):
                        break
                    waited = now_ns() - since
                    if not report:
                        pause(line, waited >= SPIN_NS)
                    if waited >= SPIN_NS and load_acquire(&all_transfers) > line.count:
                        waited = WAIT_NS if poll_lines(line, False) & (NEEDS_PYTHON | NEEDS_LAUNCH) else waited
            self.channel.attend(report, False)
        return True

    cdef int settle(self) except -1:
        """Count it, and let go of its buffers."""
        cdef Transfer *transfer
        cdef Tally counter = self.counted.native
        cdef uint64_t moved = 0
        cdef int index, reason = UNSTAGED
        if self.is_settled:
            return 0
        self.is_settled = True
        for index in range(self.count):
            transfer = self.transfers + index
            moved += transfer.moved if transfer.mode == RECEIVE else transfer.nbytes
            if transfer.gpu:
                counter, reason = self.counted.direct, transfer.reason or reason
        counter = self.counted.staged if reason else counter
        cdef int cancelled = False
        if self.group.completion.cancel_wanted:
            mpi.test_cancelled(&self.group.completion.status, &cancelled)
        if not (cancelled or self.group.completion.code):
            counter.count += 1
            counter.bytes += moved if self.nbytes < 0 else self.nbytes
        if self.entry is not None:
            (<list>self.entry)[3] = "staged" if reason else "native" if counter is self.counted.native else "direct"
        self.channel.forget(self)
        follower, self.follower = self.follower, None
        try:
            for index in range(self.count):
                free(self.transfers[index].heap)
            if (reason or (counter is self.counted.direct and not self.counted.is_explained)) and not names_are_gone:
                self.counted.is_explained |= not reason
                self.channel.policy.explain(self.counted.label, reason)
            if self.group.failure:
                set_error(self.group.completion, self.error)
        finally:
            self.keep = self.events = self.bounces = None
            if follower is not None:
                follower.end(self.error)
        return 0


cdef int read_layout(Layout *out, layout) except -1:
    out.address, out.run, out.depth = <int64_t>layout[0], layout[1], len(layout[2])
    if out.depth > MAX_AXES:
        raise ValueError(f"a kernel takes layouts of at most {MAX_AXES} axes")
    for index, (length, stride) in enumerate(layout[2]):
        out.axes[<int>index] = Axis(length, stride)
    return 0


cdef void pause(Line *line, bint is_long) noexcept nogil:
    """Between two polls. Polling MPI keeps the program's other messages moving, and yielding lets ranks share cores."""
    cpu_relax()
    if is_long and try_lock(&line.lock):
        if not line.is_closed:
            poll_mpi(line.private_comm)
        store_release(&line.lock, 0)
    if is_long or line.crowded:
        sched_yield()
