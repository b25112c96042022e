# Comparing the records of a call, and choosing its route. All ranks that read all the records get the same answer.

cdef enum:
    FITS, LOOSE, TOO_LONG
    SIGNED_FLAGS = OUTSIDE | STREAM | REFUSED


cdef inline bint differ_in_sign_alone(Header *ours, Header *theirs) noexcept nogil:
    """Whether two reductions are of integers of one size, with an op that gives the same bits for either."""
    cdef int low = min(ours.type, theirs.type), high = max(ours.type, theirs.type)
    return I8 <= low < U8 and high - low == U8 - I8 and ours.op != MAX and ours.op != MIN


cdef inline bint differ(Header *ours, Header *theirs) noexcept nogil:
    """Whether two ranks make different calls, apart from the blocks of a copy and the tables."""
    if ours.pattern != theirs.pattern or ours.op != theirs.op or ours.root != theirs.root:
        return True
    if (ours.flags ^ theirs.flags) & SIGNED_FLAGS:
        return True
    if ours.pattern == OPAQUE:
        return ours.kind != theirs.kind
    if not ours.op:
        return False
    if ours.type != theirs.type and not (ours.flags & theirs.flags & EMPTY or differ_in_sign_alone(ours, theirs)):
        return True
    return ours.sent != theirs.sent and not (ours.flags | theirs.flags) & SEND_TABLE


cdef inline uint64_t size_of(State *ring, Header *header) noexcept nogil:
    """The bytes in a call's largest buffer, as far as one record tells."""
    cdef uint64_t blocks = ring.size if header.pattern >= GATHER else 1
    if header.flags & (SEND_TABLE | RECV_TABLE | UNEVEN):
        blocks = 1
    return max(header.sent, header.room) * blocks


cdef uint64_t stated_size(State *ring, Header *header) noexcept nogil:
    """As Call.nbytes, which follows from a rank's own block where it has one."""
    cdef uint64_t own = header.room if header.pattern == SCATTER else header.sent
    cdef bint is_regular = GATHER <= header.pattern <= ALLTOALL and not header.flags & (SEND_TABLE | RECV_TABLE | UNEVEN)
    return own * ring.size if is_regular and own else size_of(ring, header)


cdef int fit_at(State *ring, Call *call, int target) noexcept nogil:
    """How the blocks that are sent to one rank fit their places."""
    cdef Slot *slot = slot_of(ring, call, target)
    cdef Slot *other
    cdef uint64_t sources = sources_of(ring, &slot.header, target), sent, room
    cdef int source, fit = FITS
    for source in range(ring.size):
        if sources & bit(source):
            other = slot_of(ring, call, source)
            sent, room = sent_block(ring, other, target).length, room_for(ring, slot, source).length
            if sent > room or (sent < room and slot.header.op):
                return TOO_LONG
            # Libraries let a v form have too much room. But some wait for ever for a block that is empty.
            if sent < room and slot.header.flags & UNEVEN and not (sent or source == target or ring.limits.uneven_leave):
                return TOO_LONG
            if sent < room and not (slot.header.flags & UNEVEN and (sent or source == target)):
                fit = LOOSE
            if slot.header.type and other.header.type and slot.header.type != other.header.type:
                fit = LOOSE
    return fit


cdef int fit_everywhere(State *ring, Call *call, int flags) noexcept nogil:
    cdef Header *header
    cdef uint64_t block = max(call.header.sent, call.header.room)
    cdef int rank, fit = FITS
    cdef bint alike = not flags & (SEND_TABLE | RECV_TABLE | UNEVEN)
    for rank in range(ring.size if alike else 0):
        header = &slot_of(ring, call, rank).header
        alike &= header.type == call.header.type
        if sources_of(ring, header, rank):
            alike &= header.room == block
        if header.pattern == BCAST or header.pattern == SCATTER:
            alike &= rank != header.root or header.sent == block
        elif header.pattern != GATHER or not header.flags & IN_PLACE:
            alike &= header.sent == block
    for rank in range(0 if alike else ring.size):
        fit = max(fit, fit_at(ring, call, rank))
    return fit


cdef int judge_alone(State *ring, Call *call) noexcept nogil:
    """The route of a call that need not wait for every rank. UNDECIDED if it has to wait, for now or for all.

    A rank looks for records after it has posted its own, so of any two ranks at least one compares them.
    """
    cdef uint64_t sources = sources_of(ring, &call.header, ring.rank)
    cdef int rank, fit
    if sources & ~call.present:
        return UNDECIDED
    for rank in range(ring.size):
        if call.present & bit(rank) and differ(&call.header, &slot_of(ring, call, rank).header):
            return MISMATCH
    for rank in range(ring.size):
        if sources & bit(rank) and not slot_of(ring, call, rank).header.flags & MAY_LEAVE:
            return UNDECIDED
    if call.header.flags & OUTSIDE:
        return DISMISSED
    fit = fit_at(ring, call, ring.rank)
    call.is_sloppy = fit == LOOSE
    return MISMATCH if fit == TOO_LONG else UPLOAD if call.takes_upload else FROM_SLOTS


cdef int judge(State *ring, Call *call) noexcept nogil:
    """The route of a call whose records are all there."""
    cdef Header *header
    cdef uint64_t may_leave = 0, elsewhere = 0, size = 0, stated = 0
    cdef int rank, fit, some = 0, every = -1
    for rank in range(ring.size):
        header = &slot_of(ring, call, rank).header
        if differ(&call.header, header):
            return MISMATCH
        some |= header.flags
        size, stated = max(size, size_of(ring, header)), max(stated, stated_size(ring, header))
        if header.flags & MAY_LEAVE:
            may_leave |= bit(rank)
        if not header.flags & EMPTY:
            every &= header.flags
        if header.sent and not header.flags & INLINE:
            elsewhere |= bit(rank)
    if call.header.pattern == OPAQUE:
        return PLANNED
    fit = fit_everywhere(ring, call, some)
    call.is_sloppy = fit == LOOSE
    if fit == TOO_LONG or (
        fit == LOOSE and <int64_t>stated > ring.limits.lenient_up_to and not (every & UNEVEN and not some & ON_GPU)
    ):
        return MISMATCH
    call.in_place_anywhere = some & IN_PLACE
    call.shares = ring.everyone
    for rank in range(ring.size if may_leave else 0):
        if may_leave & bit(rank) and not sources_of(ring, &slot_of(ring, call, rank).header, rank) & ~may_leave:
            call.shares &= ~bit(rank)
            call.anyone_left = True
    # Ranks leave only where the rest of a valid call are sure to be able to finish on the host.
    if some & (ODD | ON_GPU):
        if call.anyone_left:
            return MISMATCH
        return route_on_gpus(ring, call, some) if every & ON_GPU and not some & ODD else PLANNED
    return route_on_host(ring, call, every, elsewhere, size)


cdef inline bint overwrites_input(Call *call) noexcept nogil:
    """Whether one share of an in-place call would write what another reads."""
    return call.in_place_anywhere and (call.header.pattern == ALLTOALL or call.header.pattern == REDUCE_SCATTER)


cdef int route_on_host(State *ring, Call *call, int every, uint64_t elsewhere, int64_t size) noexcept nogil:
    cdef Limits *limits = &ring.limits
    cdef int pattern = call.header.pattern
    cdef bint sums = pattern == ALLREDUCE or pattern == REDUCE
    # The library would need all of it in float32 at once.
    cdef bint is_half = call.header.op and F16 <= call.header.type <= BF16
    if pattern == REDUCE or pattern == GATHER:
        elsewhere &= ~bit(call.header.root)
    if size and every & CACHED and not call.anyone_left:
        return PLANNED
    if sums and size < limits.native_reductions_below and not is_half:
        return LIBRARY
    if not elsewhere and limits.inline_up_to >= 0:
        return SPLIT if pattern == ALLREDUCE and size >= limits.split_from else FROM_SLOTS
    if limits.single_copy and (pattern != ALLTOALL or every & IN_PLACE or not call.in_place_anywhere):
        return SINGLE_COPY
    if call.anyone_left:
        return MISMATCH
    if is_half or size >= (limits.library_reductions_below if call.header.op else limits.library_copies_below):
        return PLANNED
    return LIBRARY


cdef int executor_of(State *ring, Call *call, int rank) noexcept nogil:
    """The rank that runs the kernels on this one's GPU. Processes on one GPU take turns, so it is the first."""
    cdef Slot *slot
    cdef uint64_t gpu = slot_of(ring, call, rank).gpu
    cdef int other
    for other in range(0 if ring.limits.own_gpu else rank):
        slot = slot_of(ring, call, other)
        if slot.header.flags & ON_GPU and slot.gpu == gpu:
            return other
    return rank


cdef int route_on_gpus(State *ring, Call *call, int some) noexcept nogil:
    cdef Slot *slot
    cdef uint64_t unexported = 0
    cdef int rank, pattern = call.header.pattern
    call.shares = 0
    for rank in range(ring.size):
        slot = slot_of(ring, call, rank)
        if slot.header.flags & ON_GPU:
            call.shares |= bit(executor_of(ring, call, rank))
            if (slot.header.sent and not slot.send.identity) or (slot.header.room and not slot.recv.identity):
                unexported |= bit(rank)
    if some & NCCL_FIRST and call.shares == ring.everyone and not ring.limits.own_gpu and ring.size > 1:
        for rank in range(ring.size):
            if slot_of(ring, call, rank).header.kind != call.header.kind:
                return PLANNED
            call.layout = (call.layout + slot_of(ring, call, rank).gpu) * <uint64_t>0x9E3779B1
        return NCCL
    if not ring.limits.kernels or overwrites_input(call) or (some & IN_PLACE and SCAN <= pattern <= EXSCAN):
        return PLANNED
    if unexported and not (unexported == call.shares and count_bits(unexported) == 1):
        return PLANNED
    call.cannot_help = unexported or not call.header.flags & ON_GPU
    return KERNEL
