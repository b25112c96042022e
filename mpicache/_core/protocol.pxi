# The life of a call in the ring: posted, judged, run in shares, released. Nothing here needs the GIL.

cdef enum:
    # How long a share is left to its owner: by a rank that waits, and by a progress thread.
    WAITER_PATIENCE = 200_000
    THREAD_PATIENCE = 20_000_000
    KERNEL_PATIENCE = 1_000_000  # Another rank has to map the arrays, and to wait for its turn on the GPU.
    SPINS_BEFORE_CLOCK = 64
    SPIN_NS = 20_000
    SMALL = 4096
    CONTROL_TAG = 3  # No message has it.

cdef enum:  # What `advance` reports.
    FINISHED_SOME = 1
    NEEDS_PYTHON = 2
    NEEDS_LAUNCH = 4  # Only a channel tells this apart.


cdef inline void lock_list(State *ring) noexcept nogil:
    while not try_lock(&ring.list_lock):
        sched_yield()


cdef void enqueue(State *ring, Call *call) noexcept nogil:
    """Give a call its number, and post it if the ring has room."""
    lock_list(ring)
    call.number = ring.next_number
    ring.next_number += 1
    store_pointer(<void **>(&ring.last.next if ring.last else &ring.first), call)
    ring.last = call
    if not ring.unposted:
        store_pointer(<void **>&ring.unposted, call)
    post_all(ring)
    store_release(&ring.list_lock, 0)


cdef void post_all(State *ring) noexcept nogil:
    while ring.unposted and post(ring, ring.unposted):
        store_pointer(<void **>&ring.unposted, ring.unposted.next)


cdef inline bint has_room(State *ring, Call *call, uint64_t end) noexcept nogil:
    if ring.reusable == call.number:
        return True
    return call.number - ring.reusable < ring.slots and (
        end - ring.starts[ring.reusable & (ring.slots - 1)] <= ring.capacity
    )


cdef inline bint overlap(Block one, Block other) noexcept nogil:
    return max(one.offset, other.offset) < min(one.offset + one.length, other.offset + other.length)


cdef inline bint conflict(Call *one, Call *other) noexcept nogil:
    return overlap(one.writes, other.reads) or overlap(one.writes, other.writes) or overlap(one.reads, other.writes)


cdef inline bint depends_on_earlier(State *ring, Call *call) noexcept nogil:
    """Whether a call that has not ended writes to this one's buffers, or reads what it writes."""
    cdef Call *listed = ring.first
    cdef Call *handed = ring.handed
    while listed != call and not conflict(listed, call):
        listed = listed.next
    while handed and not conflict(handed, call):
        handed = handed.next_handed
    return listed != call or handed != NULL


cdef bint post(State *ring, Call *call) noexcept nogil:
    cdef Slot *slot = slot_of(ring, call, ring.rank)
    cdef uint64_t nbytes = payload_size(ring, &call.header), start = ring.head, end = ring.head, at = 0
    cdef char *payload = slot.payload
    cdef char *data
    cdef Block *table
    cdef int rank
    if depends_on_earlier(ring, call):
        return False
    if nbytes > TINY:
        if start % ring.capacity + nbytes > ring.capacity:
            start = round_up(start, ring.capacity)
        end = start + round_up(nbytes, 64)
    if not has_room(ring, call, end):
        ring.reusable = call.number
        for rank in range(ring.size):
            ring.reusable = min(ring.reusable, load_acquire(&desk_of(ring, rank).released))
        if not has_room(ring, call, end):
            return False
    ring.starts[call.number & (ring.slots - 1)], ring.head = ring.head, end
    if nbytes > TINY:
        payload = <char *>(<Slot *>(desk_of(ring, ring.rank) + 1) + ring.slots) + start % ring.capacity
    data = payload + tables_size(ring, &call.header)
    if call.tables:
        memcpy(payload, call.tables + (0 if call.header.flags & SEND_TABLE else ring.size), data - payload)
    if call.header.flags & INLINE and call.header.flags & SEND_TABLE:
        table = <Block *>payload
        for rank in range(ring.size):
            memcpy(data + at, <char *>call.send.address + table[rank].offset, table[rank].length)
            table[rank].offset = at
            at += table[rank].length
    elif call.header.flags & INLINE:
        memcpy(data, <char *>call.send.address, call.outgoing)
    if call.header.flags & ON_GPU:
        slot.gpu, slot.ticket, slot.send, slot.recv = call.gpu, call.ticket, call.send, call.recv
    else:
        slot.send.address, slot.recv.address = call.send.address, call.recv.address
    # The first line comes last, as the others may be polling it.
    if nbytes > TINY:
        (<uint64_t *>slot.payload)[0] = payload - ring.base
    slot.header = call.header
    store_release(&slot.number, call.number + 1)
    if call.header.flags & MAY_LEAVE:
        full_fence()
    store_release(&call.stage, POSTED)
    return True


cdef void release(State *ring, Call *call) noexcept nogil:
    """Take a call off the list. Once the earlier ones are off too, the others may overwrite their records."""
    cdef Call *before = NULL
    cdef Call *each
    lock_list(ring)
    each = ring.first
    while each != call:
        before, each = each, each.next
    store_pointer(<void **>(&before.next if before else &ring.first), call.next)
    if ring.last == call:
        ring.last = before
    store_release(&desk_of(ring, ring.rank).released, ring.first.number if ring.first else ring.next_number)
    store_release(&ring.list_lock, 0)
    if call.is_request:
        fetch_add(&ring.requests, -1)
        fetch_add(&all_requests, -1)


cdef inline bint needs_barrier(Call *call) noexcept nogil:
    """Whether no executor may write until all are able to, as the call could not be started again."""
    return call.route == KERNEL and call.in_place_anywhere and count_bits(call.shares) > 1


cdef bint all_able(State *ring, Call *call) noexcept nogil:
    cdef int share, state
    for share in range(ring.size):
        if call.shares & bit(share):
            state = share_state(ring, call, share)
            if state == FREE or state == UNABLE:
                return False
    return True


cdef uint64_t shares_to_run(State *ring, Call *call, int64_t patience) noexcept nogil:
    """This rank's share of a call, if that is due, or else those that their owners have left lying."""
    cdef Slot *slot
    cdef uint64_t found = 0
    cdef int rank, state
    for rank in range(0 if call.all_ready else ring.size):
        slot = slot_of(ring, call, rank)
        if slot.header.flags & UNREADY and load_acquire(&slot.ready) != call.number + 1:
            return 0
    call.all_ready = True
    for rank in range(ring.size):
        if not call.shares & bit(rank):
            continue
        if rank != ring.rank and (call.cannot_help or not slot_of(ring, call, rank).header.flags & NONBLOCKING):
            continue
        state = share_state(ring, call, rank)
        if state == FREE or (state == ABLE and all_able(ring, call)):
            found |= bit(rank)
    if found & bit(ring.rank):
        return bit(ring.rank)
    if not found or call != load_pointer(<void **>&ring.first):
        return 0
    if not call.stealable_since:
        call.stealable_since = now_ns()
    if call.route == KERNEL:
        patience = max(patience, <int64_t>KERNEL_PATIENCE)
    return found if now_ns() - call.stealable_since >= patience else 0


cdef int outcome_of_shares(State *ring, Call *call) noexcept nogil:
    """The route on which a call has ended or goes on, or UNDECIDED while a share may still touch the buffers."""
    cdef int share, state, worst = DONE
    cdef bint running = False
    for share in range(ring.size):
        if call.shares & bit(share):
            state = share_state(ring, call, share)
            running |= state < DONE
            worst = max(worst, state)
    if worst == UNABLE and (not running or needs_barrier(call)):
        return REPLANNED
    return UNDECIDED if running else FAILED if worst == BROKEN else call.route


cdef inline int unless_threadless(State *ring, Call *call, int route) noexcept nogil:
    cdef int rank
    for rank in range(ring.size if route >= LIBRARY else 0):
        if slot_of(ring, call, rank).header.has_no_thread:
            return POLLED
    return route


cdef inline bint ends_in_python(Call *call) noexcept nogil:
    return call.route > DISMISSED or call.is_staged or call.is_followed


cdef void poll_producers(State *ring, Call *call) noexcept nogil:
    # A failed query means that the context is lost, which the launch or the program's next CUDA call will report.
    while call.events[0] and query_event(call.driver, call.events[0]) != NOT_READY:
        call.events[0], call.events[1] = call.events[1], NULL
    if not call.events[0]:
        store_release(&slot_of(ring, call, ring.rank).ready, call.number + 1)


cdef bint step(State *ring, Call *call, int64_t patience) noexcept nogil:
    """Take a posted call as far as it can go now. Returns whether it has a kernel for this rank to launch."""
    cdef uint64_t due, seen = call.present
    cdef int rank, route = UNDECIDED
    cdef uint64_t abandoned = load_acquire(&(<Preamble *>ring.base).abandoned)
    # The arrays of the rank that has gone may hold anything by now. Its notice will end the wait.
    if abandoned and call.number + 1 >= abandoned and call.stage == POSTED:
        return False
    if call.events[0]:
        poll_producers(ring, call)
    if call.stage == POSTED:
        for rank in range(ring.size):
            if not seen & bit(rank) and load_acquire(&slot_of(ring, call, rank).number) == call.number + 1:
                call.present |= bit(rank)
        if call.present == seen:
            return False
        if call.header.flags & REFUSED or (call.header.has_no_thread and call.header.flags & ODD):
            route = DISMISSED
        elif call.header.flags & MAY_LEAVE or call.takes_upload:
            route = judge_alone(ring, call)
        if route == UNDECIDED and call.present == ring.everyone:
            route = judge(ring, call)
        if route == UNDECIDED:
            return False
        if route == FROM_SLOTS:
            receive_from_slots(ring, call)
        call.route = unless_threadless(ring, call, route)
        call.stage = JUDGED if SPLIT <= route <= KERNEL else RESOLVED
    if call.stage != JUDGED:
        return False
    due = shares_to_run(ring, call, patience)
    for rank in range(ring.size if due and call.route != KERNEL else 0):
        if due & bit(rank) and change_share(ring, call, rank, FREE, CLAIMED):
            run_host_share(ring, call, rank)
    route = outcome_of_shares(ring, call)
    if route == UNDECIDED:
        return due and call.route == KERNEL
    if route == KERNEL and call.header.flags & STREAM:
        call.wait_status = queue_waits(ring, call, True)
    elif route == SPLIT:
        collect_ranges(ring, call)
    elif route == SINGLE_COPY and call.parked:
        memcpy(<char *>call.send.address, call.parked, call.header.room)
    call.route, call.stage = unless_threadless(ring, call, route), RESOLVED
    return False


cdef inline bint is_for_python(State *ring, Call *call) noexcept nogil:
    if call.stage != RESOLVED or call.events[0]:
        return False
    return call.route < LIBRARY or call == load_pointer(<void **>&ring.first)


cdef int advance(State *ring, int64_t patience) noexcept nogil:
    """Move every call on. The caller has the turn."""
    cdef Call *call
    cdef Call *following
    cdef int report = 0
    if load_pointer(<void **>&ring.unposted):
        lock_list(ring)
        post_all(ring)
        store_release(&ring.list_lock, 0)
    call = <Call *>load_pointer(<void **>&ring.first)
    while call and load_acquire(&call.stage) != QUEUED:
        following = <Call *>load_pointer(<void **>&call.next)
        if step(ring, call, patience):
            report |= NEEDS_PYTHON
        elif call.stage == RESOLVED and not ends_in_python(call):
            release(ring, call)
            complete(call)
            store_release(&call.done, True)
            report |= FINISHED_SOME
        elif is_for_python(ring, call):
            report |= NEEDS_PYTHON
        call = following
    return report


cdef bint relax(State *ring, int *spins, int64_t *since, int64_t limit) noexcept nogil:
    """Pause between two polls. Returns False once the wait has lasted `limit` nanoseconds.

    Polling MPI keeps the program's messages moving, and yielding lets ranks share cores.
    """
    cdef int64_t waited
    spins[0] += 1
    if spins[0] % SPINS_BEFORE_CLOCK and not ring.limits.crowded:
        cpu_relax()
        return True
    if not since[0]:
        since[0] = now_ns()
    waited = now_ns() - since[0]
    if waited >= SPIN_NS:
        poll_mpi(ring.comm)
    if waited >= SPIN_NS or ring.limits.crowded:
        sched_yield()
    return waited < limit


cdef bint spin(State *ring, Call *call, int64_t *since, int64_t limit) noexcept nogil:
    """Wait for a call, for `limit` nanoseconds at most. Returns whether there is work for Python first."""
    cdef int spins = 0, report
    while not load_acquire(&call.done):
        report = 0
        store_release(&ring.attended, True)
        if try_lock(&ring.turn):
            report = advance(ring, WAITER_PATIENCE)
            store_release(&ring.turn, 0)
        if load_acquire(&call.done):
            break
        if report & NEEDS_PYTHON:
            return True
        if not (report or relax(ring, &spins, since, limit)):
            break
    return False


cdef bint finishes_at_once(State *ring, Call *call) noexcept nogil:
    """Poll briefly for a small host call, which is over sooner than the GIL could be given up and taken again."""
    cdef int spins = 1 if ring.limits.crowded else SPINS_BEFORE_CLOCK
    if call.header.flags & (ON_GPU | UNEVEN) or size_of(ring, &call.header) > SMALL or ring.requests:
        return False
    if try_lock(&ring.turn):
        while spins and not advance(ring, WAITER_PATIENCE):
            spins -= 1
            cpu_relax()
        store_release(&ring.turn, 0)
    return load_acquire(&call.done)


cdef bint others_come_on_gpus(State *ring, int64_t limit) noexcept nogil:
    """Wait for the other ranks' records of the next call. Returns whether they came in time, all with GPU arrays."""
    cdef Call call
    cdef int64_t since = 0
    cdef int rank, spins = 0
    call.number = ring.next_number
    for rank in range(ring.size):
        if rank != ring.rank:
            while load_acquire(&slot_of(ring, &call, rank).number) != call.number + 1:
                if not relax(ring, &spins, &since, limit):
                    return False
            if slot_of(ring, &call, rank).header.flags & (ON_GPU | ODD) != ON_GPU:
                return False
    return True
