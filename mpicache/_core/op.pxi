# One call in a ring, as Python sees it.

cdef enum:
    WAIT_NS = 1_000_000  # A wait stays in C for so long at a time. Python sees to signals and to missing ranks.

cdef object summarize = None
cdef object clocks = None


@cython.final
cdef class Tally:
    """As _diagnostics.counters.Tally, in whose place it stands."""

    cdef public int64_t count, bytes
    cdef public double seconds


@cython.final
cdef class Method:
    """A collective in one form, with the counters of its calls."""

    cdef readonly str label
    cdef readonly object python
    cdef public object fallback
    """The method in Python, for the arguments that are not read here."""
    cdef int pattern, kind, buffers
    cdef bint counted, uneven, reduces, rooted, nonblocking, takes_nccl
    cdef Tally shared, direct
    cdef tuple names, defaults

    def __init__(self, python, int index, int pattern, bint nonblocking, bint takes_nccl, dict parameters, shared,
                 direct):
        """`parameters` has the default of each, and an Ellipsis where there is none."""
        self.names, self.defaults = tuple(parameters), tuple(parameters.values())
        kind = python.kind
        self.python, self.label, self.kind, self.pattern = python, python.label, index, pattern
        self.counted, self.uneven, self.reduces, self.rooted = kind.counted, kind.uneven, kind.reduces, kind.rooted
        self.buffers = 1 if pattern == BCAST else 2
        self.nonblocking, self.takes_nccl = nonblocking, takes_nccl
        self.shared, self.direct = shared, direct


@cython.final
@cython.freelist(8)
cdef class Op:
    """One call. It owns its buffers until it has ended, and behind a request it has the interface of a Task."""

    cdef Call call
    cdef Ring ring
    cdef Gpu gpu
    cdef readonly Method method
    cdef readonly int64_t nbytes
    cdef public object arguments, entry, task, staging, described, request, follower
    cdef readonly object stream  # The GPU and the handle, if it is a stream-ordered call that was read here.
    cdef public bint counts
    cdef object events, failure
    cdef bint is_settled

    def __dealloc__(self):
        free(self.call.tables)
        free(self.call.parked)
        if self.call.completion:
            on_free(self.call.completion)

    def __str__(self):
        cdef Header *header = &self.call.header
        return summarize(self.method.python, header.op, header.type, header.root, self.nbytes)

    @property
    def route(self):
        return self.call.route

    @property
    def is_request(self):
        return self.call.is_request

    @property
    def has_no_thread(self):
        return self.call.header.has_no_thread

    @property
    def likeness(self):
        """Equal on all ranks, and for two calls on the route NCCL if they differ only in their sizes and addresses."""
        cdef Header *header = &self.call.header
        return self.call.layout, header.kind, header.op, header.type if header.op else 0, self.call.in_place_anywhere

    @property
    def is_sloppy(self):
        return self.call.is_sloppy

    @property
    def transport(self):
        """The name under which it is counted, if the ring has carried it."""
        return self.transport_name()

    cdef str transport_name(self):
        if self.call.is_staged or self.call.route == UPLOAD:
            return "staged"
        return "shared" if self.call.route <= SPLIT else "direct"

    @property
    def error(self):
        return self.failure

    @error.setter
    def error(self, error):
        self.failure = error
        if self.call.completion:
            set_error(self.call.completion, error)

    def stage(self, staging):
        """Have the ring's policy `resolve` the call even if all goes well, as its buffers are stand-ins."""
        self.staging, self.call.is_staged = staging, True

    def follow(self, events):
        """Before it is posted: its arrays are in use until these events, of which there are two at most."""
        if self.gpu is None or not events:
            return
        self.events, self.call.driver = events, &self.gpu.driver
        self.call.header.flags |= UNREADY
        for index, event in enumerate(events):
            self.call.events[index] = <void *><uint64_t>event.handle

    def records(self):
        """While it is being resolved, the records that have been seen, as arguments for _engine.slots.records.Record."""
        cdef State *ring = self.ring.state
        cdef Slot *slot
        cdef int rank, other
        found = []
        for rank in range(ring.size):
            if not self.call.present & bit(rank):
                continue
            slot = slot_of(ring, &self.call, rank)
            sources = sources_of(ring, &slot.header, rank)
            text = inline_data(ring, slot)[:slot.header.sent] if slot.header.flags & REFUSED else b""
            if share_state(ring, &self.call, rank) == BROKEN:
                text = <bytes>slot.why
            found.append((
                rank, slot.header.kind, slot.header.flags, slot.header.op, slot.header.type, slot.header.root,
                stated_size(ring, &slot.header), text.decode(errors="replace"),
                [sent_block(ring, slot, other).length for other in range(ring.size)],
                {other: room_for(ring, slot, other).length for other in range(ring.size) if sources >> other & 1},
            ))
        return found

    def sent_by_root(self):
        """While it is being resolved."""
        return slot_of(self.ring.state, &self.call, self.call.header.root).header.sent

    def upload(self):
        """While it is being resolved, copy the data that the root has left to this rank's GPU."""
        cdef Slot *slot = slot_of(self.ring.state, &self.call, self.call.header.root)
        if slot.header.sent:
            stream = self.gpu.device.stream
            stream.upload(self.call.recv.address, <uint64_t>inline_data(self.ring.state, slot), slot.header.sent)
            stream.synchronize()

    def conclude(self, error):
        """End the request of a call that was handed over to `task`."""
        self.error = error
        self.arguments = self.entry = self.described = None
        self.end()

    cdef void hand_over(self) noexcept:
        """Until it ends, keep later calls off its buffers, although it leaves the ring."""
        cdef State *ring = self.ring.state
        Py_INCREF(self)
        lock_list(ring)
        self.call.is_handed, self.call.next_handed, ring.handed = True, ring.handed, &self.call
        store_release(&ring.list_lock, 0)

    cdef int end(self) except -1:
        cdef State *ring = self.ring.state
        cdef Call **link = &ring.handed
        if self.call.is_handed:
            lock_list(ring)
            while link[0] != &self.call:
                link = &link[0].next_handed
            link[0], self.call.is_handed = self.call.next_handed, False
            store_release(&ring.list_lock, 0)
            Py_XDECREF(self.call.op)
        with nogil:
            complete(&self.call)
        follower, self.follower = self.follower, None
        if follower is not None:
            follower.end(self.failure)
        return 0

    def pursue(self):
        """Wait a little for the ring's part of the call, and return whether that is over."""
        if self.ring.pursue(self):
            return True
        advance_all()
        return False

    @property
    def done(self):
        return bool(load_acquire(&self.call.done)) and (self.task is None or self.task.done)

    def test(self):
        if not load_acquire(&self.call.done):
            self.ring.poll(WAITER_PATIENCE)
        if not load_acquire(&self.call.done):
            # A rank that has yet to start this call may be waiting for a message of this one's.
            with nogil:
                poll_mpi(self.ring.state.comm)
                if self.ring.state.limits.crowded:
                    sched_yield()
        return bool(load_acquire(&self.call.done)) and (self.task is None or self.task.test())

    cpdef wait(self):
        cdef int64_t begun = now_ns() if clocks.running else 0
        if not load_acquire(&self.call.done):
            self.ring.wait(self)
        self.settle()
        self.ring.reap()
        if self.task is not None:
            self.task.wait()
        elif begun and self.failure is None and self.call.route < LIBRARY and self.ring.policy is not None:
            self.ring.policy.add_time(self, (now_ns() - begun) * 1e-9)

    def cancel(self):
        """A collective cannot be cancelled."""

    cdef bint is_explained(self) noexcept:
        """False the first time that a method takes a route, which Python then logs."""
        cdef uint64_t *methods = self.ring.explained + max(0, self.call.route - SPLIT)
        cdef uint64_t before = methods[0]
        methods[0] |= bit(2 * self.method.kind + self.call.is_request)
        return before == methods[0] or names_are_gone

    cdef int settle(self) except -1:
        """Count and record a call that has left the ring, and let go of its buffers."""
        cdef Tally counter
        if self.is_settled:
            return 0
        self.is_settled = True
        free(self.call.parked)
        self.call.parked = NULL
        if self.call.is_sloppy and self.failure is None:
            self.ring.policy.warn_of_sloppy(self)
        if self.call.route >= LIBRARY or self.call.route == DISMISSED:
            return 0
        if self.counts:
            (<list>self.entry)[3] = self.transport_name() if self.failure is None else type(self.failure).__name__
            if self.failure is None and self.call.route < UPLOAD and not self.call.is_staged and self.is_explained():
                counter = self.method.shared if self.call.route <= SPLIT else self.method.direct
                counter.count += 1
                counter.bytes += self.nbytes
            elif self.failure is None:
                self.ring.policy.count(self)
        self.arguments = self.entry = self.events = self.staging = self.described = None
        return 0
