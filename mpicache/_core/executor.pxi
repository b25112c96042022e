# A ring's dealings with GPUs: exporting this rank's arrays, mapping the others', and running shares.

cdef enum:
    MAX_EXPORTS = 4096


@cython.final
cdef class Executor:
    """The GPU side of one ring. The registration cache owns the mappings, and this keeps quick ways to them."""

    cdef State *state
    cdef object policy, registrations, lock
    cdef dict gpus, exports, bases
    cdef set trusted
    cdef Batch batch
    cdef uint64_t all_freed
    cdef uint64_t freed[MAX_RANKS]

    def __init__(self, Ring ring, registrations):
        self.state, self.policy = ring.state, ring.policy
        self.registrations, self.lock, self.bases = registrations, registrations.lock, registrations.bases
        self.gpus, self.exports, self.trusted, self.batch = {}, {}, set(), Batch()

    cdef Gpu gpu_of(self, device):
        gpu = self.gpus.get(device)
        if gpu is None:
            gpu = self.gpus[device] = Gpu(device, self.policy.name_of(device), self.policy.kernel)
        return gpu

    cdef int export(self, Gpu gpu, Place *place, uint64_t span) except -1:
        """Fill in the allocation of a place whose address is set."""
        cdef uint64_t identity = gpu.identify(place.address)
        cdef tuple known = self.exports.get(identity)
        if known is None or place.address + span > <uint64_t>known[1] + <uint64_t>known[2]:
            known = self.policy.export(gpu.device, place.address, span)
            if len(self.exports) >= MAX_EXPORTS:
                self.exports.clear()
            # Memory that lies in several allocations has an identity of its own, which only Python can find.
            if known[0] == identity or (not known[0] and identity not in self.exports):
                self.exports[identity] = known
        cdef bytes handle = known[3]
        if len(handle) <= HANDLE:
            place.identity, place.base, place.size, place.handle_length = known[0], known[1], known[2], len(handle)
            memcpy(place.handle, PyBytes_AS_STRING(handle), len(handle))
        return 0

    cdef uint64_t reach(self, Gpu gpu, int rank, Place *place, uint64_t nbytes) except? 0:
        key = (place.identity * MAX_RANKS + rank) * 64 + gpu.ordinal
        base = self.bases.get(key)
        if base is None:
            base = self.policy.map(
                gpu.device, rank, place.identity, place.size, place.handle[:place.handle_length], nbytes
            )
            self.bases[key] = base
        return <uint64_t>base + place.address - place.base

    cdef int look_for_frees(self) except -1:
        if load_acquire(&(<Preamble *>self.state.base).freed_count) != self.all_freed and self.lock.acquire(False):
            try:
                self.unmap_freed()
            finally:
                self.lock.release()
        return 0

    cdef int unmap_freed(self) except -1:
        """Close the mappings that other ranks have announced as freed. The caller has the lock."""
        cdef Desk *desk
        cdef uint64_t count, index, total = load_acquire(&(<Preamble *>self.state.base).freed_count)
        cdef int rank
        if total == self.all_freed:
            return 0
        self.all_freed = total
        for rank in range(self.state.size):
            desk = desk_of(self.state, rank)
            count = load_acquire(&desk.freed_count)
            if rank != self.state.rank and count != self.freed[rank]:
                freed = [
                    load_acquire(&desk.freed[index % MAILBOX])
                    for index in range(self.freed[rank], min(count, self.freed[rank] + MAILBOX))
                ]
                if load_acquire(&desk.freed_count) - self.freed[rank] >= MAILBOX:
                    freed = None
                self.freed[rank] = count
                self.policy.unmap(rank, freed)
        return 0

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
                    if self.registrations.overfull and not self.registrations.promised:
                        self.registrations.unmap_all()
                finally:
                    gpu.driver.exchange_capture_mode(&mode)
                    leave_context(&gpu.driver, entered)
                    self.lock.release()
        return 0


cdef void describe_error(Gpu gpu, int status, char *why) noexcept:
    cdef bytes text = gpu.describe_error(status).encode()
    snprintf(why, WHY, "%s", <char *>text)
