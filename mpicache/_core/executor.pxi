# Running the shares of a ring's calls on a GPU.


@cython.final
cdef class Executor(Mappings):
    """The GPU side of one ring."""

    cdef State *state
    cdef set trusted
    cdef Batch batch

    def __init__(self, Ring ring, registrations):
        super().__init__(ring.policy, registrations)
        self.state, self.trusted, self.batch = ring.state, set(), Batch()
        self.share(ring.state.base, &desk_of(ring.state, 0).freed, ring.state.stride, ring.state.rank, ring.state.size)

    cdef int prepare(self, Op op, int share) except -1:
        """Add the rows of a share to the batch. Raises if this rank cannot run it."""
        cdef State *ring = self.state
        cdef Call *call = &op.call
        cdef uint64_t sends[MAX_RANKS]
        cdef uint64_t recvs[MAX_RANKS]
        cdef Slot *slot
        cdef int rank
        if count_bits(call.shares) > 1:
            layout = tuple([
                slot_of(ring, call, rank).gpu if slot_of(ring, call, rank).header.flags & ON_GPU else 0
                for rank in range(ring.size)
            ])
            if layout not in self.trusted:
                self.policy.require_peer_access(layout)
                self.trusted.add(layout)
        for rank in range(ring.size):
            slot = slot_of(ring, call, rank)
            sends[rank], recvs[rank] = call.send.address, call.recv.address
            if rank != ring.rank and slot.header.sent:
                sends[rank] = self.reach(op.gpu, rank, &slot.send, outgoing_of(ring, &slot.header))
            if rank != ring.rank and slot.header.room:
                recvs[rank] = self.reach(op.gpu, rank, &slot.recv, size_of(ring, &slot.header))
        return self.batch.add_share(op.gpu, ring, call, share, sends, recvs)

    cdef bint is_able(self, Op op, int share) except -1:
        """Prepare a share, and return whether it may be claimed. That changes no buffer, so several ranks may do it."""
        cdef State *ring = self.state
        cdef Call *call = &op.call
        try:
            self.prepare(op, share)
        except Exception as error:
            why = self.policy.error_text(error)
            if share != ring.rank:
                call.cannot_help = True
            elif not change_share(ring, call, share, FREE, UNABLE) and change_share(ring, call, share, ABLE, CLAIMED):
                end_share(ring, call, share, BROKEN, why)
            return False
        if needs_barrier(call):
            change_share(ring, call, share, FREE, ABLE)
        return not needs_barrier(call) or all_able(ring, call)

    cdef void run(self, Gpu gpu, Share *shares, int count) noexcept nogil:
        """Claim the shares that are still to be had, and run them. The program may keep the GIL for ever from here."""
        cdef State *ring = self.state
        cdef Py_ssize_t row
        cdef int index, status
        cdef char why[WHY]
        for index in range(count):
            if not change_share(ring, shares[index].call, shares[index].owner, ABLE, CLAIMED):
                shares[index].call = NULL
                for row in range(shares[index].start, shares[index].stop):
                    self.batch.rows[row].blocks = 0
        status = self.batch.run(&gpu.driver)
        if status:
            snprintf(why, WHY, "the CUDA driver failed with error %d", status)
            with gil:
                describe_error(gpu, status, why)
        for index in range(count):
            if shares[index].call:
                end_share(ring, shares[index].call, shares[index].owner, BROKEN if status else DONE, why)

    cdef int queue(self, Op op) except -1:
        """Queue this rank's share of a stream-ordered call between its waits and its signal, using the empty batch."""
        cdef State *ring = self.state
        cdef Call *call = &op.call
        cdef char why[WHY]
        cdef bint launched
        cdef int status
        cdef uint64_t ticket
        if self.is_able(op, ring.rank):
            ticket = slot_of(ring, call, ring.rank).done_ticket = op.gpu.flags.take()
            with nogil:
                status = queue_waits(ring, call, False) or self.batch.queue(call.driver, call.stream, &launched)
                status = status or queue_signal(ring, call, ticket)
            if status:
                op.gpu.flags.cancel(ticket)
                describe_error(op.gpu, status, why)
            end_share(ring, call, ring.rank, BROKEN if status else DONE, why)
        self.batch.count = 0
        return 0

    cdef int launch(self, int64_t patience) except -1:
        """Run the shares that are due on one GPU, as one batch. The caller has the ring's turn."""
        cdef State *ring = self.state
        cdef Call *call = <Call *>load_pointer(<void **>&ring.first)
        cdef Share shares[MAX_SLOTS]
        cdef Gpu gpu = None
        cdef Op op
        cdef uint64_t due
        cdef int owner, count = 0, mode = CAPTURE_RELAXED
        cdef bint entered = False
        try:
            while call and load_acquire(&call.stage) != QUEUED:
                op = <Op>call.op
                due = shares_to_run(ring, call, patience) if call.stage == JUDGED and call.route == KERNEL else 0
                if due and gpu is None:
                    if not self.lock.acquire(False):
                        return 0
                    gpu, self.batch.count = op.gpu, 0
                    entered = enter_context(&gpu.driver)
                    gpu.driver.exchange_capture_mode(&mode)
                    self.unmap_freed()
                if due and call.header.flags & STREAM:
                    if op.gpu is gpu and not count:
                        self.queue(op)
                    due = 0
                for owner in range(ring.size if due and op.gpu is gpu else 0):
                    if due & bit(owner) and count < MAX_SLOTS:
                        shares[count] = Share(call, owner, self.batch.count, 0)
                        if self.is_able(op, owner):
                            shares[count].stop = self.batch.count
                            count += 1
                        else:
                            self.batch.count = shares[count].start
                call = <Call *>load_pointer(<void **>&call.next)
            if count:
                with nogil:
                    self.run(gpu, shares, count)
        finally:
            if gpu is not None:
                try:
                    self.trim()
                finally:
                    gpu.driver.exchange_capture_mode(&mode)
                    leave_context(&gpu.driver, entered)
                    self.lock.release()
        return 0


cdef void describe_error(Gpu gpu, int status, char *why) noexcept:
    cdef bytes text = gpu.describe_error(status).encode()
    snprintf(why, WHY, "%s", <char *>text)
