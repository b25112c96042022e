# Moving and combining host data: from the slots, or straight between the ranks' arrays.

cdef enum:
    SCRATCH = 1 << 20  # It should stay in a core's cache.
    LONGEST_CHUNK = 256 << 10

cdef void *spare_scratch = NULL


cdef struct Spot:
    int process  # 0 for this one.
    uint64_t address


cdef inline Spot source_spot(State *ring, Call *call, int source, int target) noexcept nogil:
    cdef Slot *slot = slot_of(ring, call, source)
    cdef uint64_t offset = sent_block(ring, slot, target).offset
    if slot.header.flags & INLINE:
        return Spot(0, <uint64_t>inline_data(ring, slot) + offset)
    if source == ring.rank:
        return Spot(0, call.send.address + offset)
    return Spot(ring.processes[source], slot.send.address + offset)


cdef inline Spot target_spot(State *ring, Call *call, int source, int target) noexcept nogil:
    cdef Slot *slot = slot_of(ring, call, target)
    cdef uint64_t offset = room_for(ring, slot, source).offset
    if target == ring.rank:
        return Spot(0, call.recv.address + offset)
    return Spot(ring.processes[target], slot.recv.address + offset)


cdef void receive_from_slots(State *ring, Call *call) noexcept nogil:
    cdef char *operands[MAX_RANKS]
    cdef uint64_t sources = sources_of(ring, &call.header, ring.rank), nbytes
    cdef int source, count = 0, me = ring.rank
    for source in range(ring.size):
        if not sources & bit(source):
            continue
        operands[count] = <char *>source_spot(ring, call, source, me).address
        if call.header.op:
            count += 1
        else:
            nbytes = sent_block(ring, slot_of(ring, call, source), me).length
            if nbytes:
                memmove(<char *>target_spot(ring, call, source, me).address, operands[0], nbytes)
    if count and call.header.room:
        combine(call.header.type, call.header.op, <char *>call.recv.address, operands, count, call.header.room)


cdef void reduce_in_slots(State *ring, Call *call, int share) noexcept nogil:
    """Reduce one range of the payloads into that of its owner. No other share reads this range."""
    cdef char *operands[MAX_RANKS]
    cdef Block part = range_of(call.header.sent, ring.everyone, share, 64)
    cdef int source
    for source in range(ring.size):
        operands[source] = inline_data(ring, slot_of(ring, call, source)) + part.offset
    combine(call.header.type, call.header.op, operands[share], operands, ring.size, part.length)


cdef void collect_ranges(State *ring, Call *call) noexcept nogil:
    cdef Block part
    cdef int share
    for share in range(ring.size):
        part = range_of(call.header.sent, ring.everyone, share, 64)
        memcpy(<char *>call.recv.address + part.offset, inline_data(ring, slot_of(ring, call, share)) + part.offset,
               part.length)


cdef int transfer(Spot target, Spot source, Block part, char *scratch) noexcept nogil:
    """Copy a range between any two processes. Returns 0, or the error's number."""
    cdef uint64_t to = target.address + part.offset, origin = source.address + part.offset, at = 0, nbytes
    cdef int error = 0
    if not source.process:
        if target.process:
            return copy_across(target.process, True, <char *>origin, to, part.length)
        if part.length and to != origin:
            memmove(<char *>to, <char *>origin, part.length)
        return 0
    if not target.process:
        return copy_across(source.process, False, <char *>to, origin, part.length)
    while at < part.length and not error:
        nbytes = min(part.length - at, <uint64_t>LONGEST_CHUNK)
        error = copy_across(source.process, False, scratch, origin + at, nbytes) \
            or copy_across(target.process, True, scratch, to + at, nbytes)
        at += nbytes
    return error


cdef inline int copy_block(State *ring, Call *call, int source, int target, char *scratch) noexcept nogil:
    return transfer(
        target_spot(ring, call, source, target), source_spot(ring, call, source, target),
        Block(0, sent_block(ring, slot_of(ring, call, source), target).length), scratch,
    )


cdef int copy_share(State *ring, Call *call, int share, char *scratch) noexcept nogil:
    """Copy the blocks that one rank receives. In a Gather the senders copy theirs, or the root would do all the work."""
    cdef uint64_t sources = sources_of(ring, &slot_of(ring, call, share).header, share)
    cdef int turn, other, root = call.header.root, error = 0
    if call.header.pattern == GATHER and share != root:
        return 0 if slot_of(ring, call, share).header.flags & INLINE else copy_block(ring, call, share, root, scratch)
    for turn in range(ring.size):
        # Each starts with itself, so that the ranks do not all pin the pages of one process at once.
        other = (share + turn) % ring.size
        if sources & bit(other) and (
            call.header.pattern != GATHER or other == root or slot_of(ring, call, other).header.flags & INLINE
        ):
            error = error or copy_block(ring, call, other, share, scratch)
    return error


cdef int broadcast_share(State *ring, Call *call, int share, char *scratch) noexcept nogil:
    """Fetch one range from the root and give it to the others. If all read the root, they would queue for its pages."""
    cdef int root = call.header.root, me = ring.rank, turn, target, error = 0
    cdef Block part = range_of(slot_of(ring, call, root).header.sent, ring.everyone, share, 4096), chunk
    cdef Spot source = source_spot(ring, call, root, me), own = source if me == root else target_spot(ring, call, root, me)
    while part.length and not error:
        chunk = Block(part.offset, part.length if ring.size == 2 else min(part.length, <uint64_t>LONGEST_CHUNK))
        error = transfer(own, source, chunk, scratch)
        for turn in range(1, ring.size):
            target = (me + turn) % ring.size
            if target != root:
                error = error or transfer(target_spot(ring, call, root, target), own, chunk, scratch)
        part = Block(part.offset + chunk.length, part.length - chunk.length)
    return error


cdef int swap_share(State *ring, Call *call, int share, char *scratch) noexcept nogil:
    """For an Alltoall in place: swap one half of each pair of blocks that a rank has with another."""
    cdef Block part, chunk
    cdef Spot parked
    cdef int turn, other, error = 0
    for turn in range(1, ring.size):
        other = (share + turn) % ring.size
        part = range_of(sent_block(ring, slot_of(ring, call, share), other).length, bit(share) | bit(other), share, 64)
        while part.length and not error:
            chunk = Block(part.offset, min(part.length, <uint64_t>LONGEST_CHUNK))
            parked = Spot(0, <uint64_t>scratch + LONGEST_CHUNK - chunk.offset)
            error = (
                transfer(parked, source_spot(ring, call, other, share), chunk, scratch)
                or transfer(target_spot(ring, call, share, other), source_spot(ring, call, share, other), chunk, scratch)
                or transfer(target_spot(ring, call, other, share), parked, chunk, scratch)
            )
            part = Block(part.offset + chunk.length, part.length - chunk.length)
    return error


cdef int reduce_share(State *ring, Call *call, int share, char *scratch) noexcept nogil:
    """Reduce one range of every step, or in a Reduce_scatter one rank's block, a chunk at a time."""
    cdef char *operands[MAX_RANKS]
    cdef char *result = NULL
    cdef Header *header = &call.header
    cdef bint scatters = header.pattern == REDUCE_SCATTER
    cdef Block part = range_of(header.sent, ring.everyone, share, 64)
    cdef uint64_t chunk = min(<uint64_t>LONGEST_CHUNK, <uint64_t>(SCRATCH // (ring.size + 1) // 64 * 64))
    cdef uint64_t at, nbytes
    cdef int turn, rank, count, combined, error = 0
    cdef Spot spot
    if scatters:
        part = Block(0, slot_of(ring, call, share).header.room)
    at = part.offset
    while at < part.offset + part.length and not error:
        nbytes = min(chunk, part.offset + part.length - at)
        for turn in range(ring.size):
            rank = (share + turn) % ring.size
            spot = source_spot(ring, call, rank, share)
            operands[rank] = scratch + rank * chunk if spot.process else <char *>spot.address + at
            if spot.process:
                error = error or copy_across(spot.process, False, operands[rank], spot.address + at, nbytes)
        combined = 0
        for turn in range(0 if error else 1 if scatters else ring.size):
            # A scan goes downwards, as this rank's result may overwrite an operand of the higher ones.
            rank = ring.size - 1 - turn if SCAN <= header.pattern <= EXSCAN else (share + turn) % ring.size
            count = count_bits(sources_of(ring, header, rank))
            if not count:
                continue
            spot = target_spot(ring, call, 0, rank)
            if count != combined:
                result = scratch + ring.size * chunk if spot.process else <char *>spot.address + at
                combine(header.type, header.op, result, operands, count, nbytes)
                combined = count
            error = error or transfer(Spot(spot.process, spot.address + at), Spot(0, <uint64_t>result),
                                      Block(0, nbytes), NULL)
        at += nbytes
    return error


cdef void run_host_share(State *ring, Call *call, int share) noexcept nogil:
    cdef char *scratch
    cdef int error = 0
    if call.route == SPLIT:
        reduce_in_slots(ring, call, share)
    else:
        scratch = <char *>(exchange_pointer(&spare_scratch, NULL))
        if not scratch:
            scratch = <char *>malloc(SCRATCH + 64)
        if not scratch:
            error = ENOMEM
        elif call.header.op:
            error = reduce_share(ring, call, share, <char *>round_up(<uint64_t>scratch, 64))
        elif call.header.pattern == BCAST:
            error = broadcast_share(ring, call, share, scratch)
        elif overwrites_input(call):
            error = swap_share(ring, call, share, scratch)
        else:
            error = copy_share(ring, call, share, scratch)
        free(exchange_pointer(&spare_scratch, scratch))
    # A call can be run again by another route, unless it has overwritten its input or some ranks have gone.
    if error and ((call.in_place_anywhere and call.header.op) or overwrites_input(call) or call.anyone_left):
        end_share(ring, call, share, BROKEN, strerror(error))
    else:
        end_share(ring, call, share, UNABLE if error else DONE, NULL)


def read_process(int process, uint64_t address, size_t nbytes):
    """Another process's bytes, by process_vm_readv."""
    data = PyBytes_FromStringAndSize(NULL, nbytes)
    cdef int error = copy_across(process, False, PyBytes_AS_STRING(data), address, nbytes)
    if error:
        raise OSError(error, strerror(error).decode())
    return data


def write_process(int process, uint64_t address, bytes data):
    cdef int error = copy_across(process, True, PyBytes_AS_STRING(data), address, len(data))
    if error:
        raise OSError(error, strerror(error).decode())
