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
        if load_acquire(<uint64_t *>self.state.base) != self.all_freed and self.lock.acquire(False):
            try:
                self.unmap_freed()
            finally:
                self.lock.release()
        return 0

    cdef int unmap_freed(self) except -1:
        """Close the mappings that other ranks have announced as freed. The caller has the lock."""
        cdef Desk *desk
        cdef uint64_t count, index, total = load_acquire(<uint64_t *>self.state.base)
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

    cdef bint claim(self, Op op, int share) except -1:
        """Prepare a share, and then try to take it. Preparing changes nothing, so several ranks may do that."""
        cdef State *ring = self.state
        cdef Call *call = &op.call
        cdef Py_ssize_t before = self.batch.count
        try:
            self.prepare(op, share)
        except Exception as error:
            self.batch.count = before
            if share != ring.rank:
                call.cannot_help = True
            elif not change_share(ring, call, share, FREE, UNABLE) and change_share(ring, call, share, ABLE, CLAIMED):
                why = self.policy.error_text(error)
                end_share(ring, call, share, BROKEN, why)
            return False
        if needs_barrier(call):
            change_share(ring, call, share, FREE, ABLE)
        if (not needs_barrier(call) or all_able(ring, call)) and change_share(ring, call, share, ABLE, CLAIMED):
            return True
        self.batch.count = before
        return False

    cdef int launch(self, int64_t patience) except -1:
        """Run all the shares that are due on one GPU, as one batch. The caller has the ring's turn."""
        cdef State *ring = self.state
        cdef Call *call = <Call *>load_pointer(<void **>&ring.first)
        cdef Gpu gpu = None
        cdef Op op
        cdef uint64_t due
        cdef int share, mode = CAPTURE_RELAXED, state = BROKEN
        cdef bint entered = False
        cdef bytes why = b"it was interrupted"
        cdef list claims = []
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
                for share in range(ring.size if due and op.gpu is gpu else 0):
                    if due & bit(share) and self.claim(op, share):
                        claims.append((op, share))
                call = <Call *>load_pointer(<void **>&call.next)
            if claims:
                try:
                    self.batch.run(gpu)
                    state = DONE
                except Exception as error:
                    why = self.policy.error_text(error)
        finally:
            for op, share in claims:
                end_share(ring, &op.call, share, state, why)
            if gpu is not None:
                try:
                    if self.registrations.overfull:
                        self.registrations.unmap_all()
                finally:
                    gpu.driver.exchange_capture_mode(&mode)
                    leave_context(&gpu.driver, entered)
                    self.lock.release()
        return 0
