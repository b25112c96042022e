# Exporting this rank's arrays and mapping the others', for a ring or for a communicator's channels.

cdef enum:
    MAX_EXPORTS = 4096


cdef inline uint64_t key_of(Gpu gpu, int rank, Place *place) noexcept:
    return (place.identity * MAX_RANKS + rank) * 64 + gpu.ordinal


cdef class Mappings:
    """The registration cache owns the mappings, and this keeps quick ways to them. `policy` is a _engine.sharing.Sharing."""

    cdef object policy, registrations, lock
    cdef dict gpus, exports, bases
    cdef bint has_new_export
    cdef int rank, size
    cdef uint64_t *all_freed  # In shared memory, as is each rank's Freed, `stride` bytes after the one before.
    cdef char *first_freed
    cdef uint64_t stride, all_seen
    cdef uint64_t seen[MAX_RANKS]

    def __init__(self, policy, registrations):
        self.policy, self.registrations = policy, registrations
        self.lock, self.bases, self.gpus, self.exports = registrations.lock, registrations.bases, {}, {}

    cdef void share(self, char *base, Freed *first, uint64_t stride, int rank, int size) noexcept:
        self.all_freed, self.first_freed = &(<Preamble *>base).freed_count, <char *>first
        self.stride, self.rank, self.size = stride, rank, size

    cdef Gpu gpu_of(self, device):
        gpu = self.gpus.get(device)
        if gpu is None:
            gpu = self.gpus[device] = Gpu(device, self.policy.name_of(device), self.policy)
        return gpu

    cdef int export(self, Gpu gpu, Place *place, uint64_t span) except -1:
        """Fill in the allocation of a place whose address is set."""
        cdef uint64_t identity = gpu.identify(place.address)
        cdef tuple known = self.exports.get(identity)
        if known is None or place.address + span > <uint64_t>known[1] + <uint64_t>known[2]:
            known = self.policy.export(gpu.device, place.address, span)
            self.has_new_export = True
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

    cdef uint64_t find(self, Gpu gpu, int rank, Place *place) except? 0:
        """Where this process reaches a place of another rank's, or 0 if it has no mapping for it."""
        base = self.bases.get(key_of(gpu, rank, place))
        return 0 if base is None else <uint64_t>base + place.address - place.base

    cdef uint64_t reach(self, Gpu gpu, int rank, Place *place, uint64_t nbytes) except? 0:
        cdef uint64_t address = self.find(gpu, rank, place)
        if address:
            return address
        base = self.policy.map(gpu.device, rank, place.identity, place.size, place.handle[:place.handle_length], nbytes)
        self.bases[key_of(gpu, rank, place)] = base
        return <uint64_t>base + place.address - place.base

    cdef bint has_news(self) noexcept:
        return load_acquire(self.all_freed) != self.all_seen

    cdef int look_for_frees(self) except -1:
        if self.has_news() and self.lock.acquire(False):
            try:
                self.unmap_freed()
            finally:
                self.lock.release()
        return 0

    cdef int unmap_freed(self) except -1:
        """Close the mappings that other ranks have announced as freed. The caller has the lock."""
        cdef Freed *theirs
        cdef uint64_t count, index, total = load_acquire(self.all_freed)
        cdef int rank
        if total == self.all_seen:
            return 0
        self.all_seen = total
        for rank in range(self.size):
            theirs = <Freed *>(self.first_freed + rank * self.stride)
            count = load_acquire(&theirs.count)
            if rank != self.rank and count != self.seen[rank]:
                freed = [
                    load_acquire(&theirs.identities[index % MAILBOX])
                    for index in range(self.seen[rank], min(count, self.seen[rank] + MAILBOX))
                ]
                if load_acquire(&theirs.count) - self.seen[rank] >= MAILBOX:
                    freed = None
                self.seen[rank] = count
                self.policy.unmap(rank, freed)
        return 0

    cdef int trim(self) except -1:
        """After a launch, with the lock."""
        if self.registrations.overfull and not self.registrations.promised:
            self.registrations.unmap_all()
        return 0

    def announce_freed(self, identities):
        """Tell the others to unmap these allocations of this rank's."""
        cdef Freed *ours = <Freed *>(self.first_freed + self.rank * self.stride)
        for identity in identities:
            store_release(&ours.identities[ours.count % MAILBOX], identity)
            store_release(&ours.count, ours.count + 1)
            fetch_add(self.all_freed, 1)
        self.exports.clear()
