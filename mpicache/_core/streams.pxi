# Stream-ordered calls in a ring. _transports/direct/stream_ordered.py describes their signals, and _device/flags.py the
# tickets. Here a rank's record has the ticket of its first signal, and an executor's slot that of its second.

cdef enum:
    WAIT_OP = 1
    WRITE_OP = 2

cdef struct MemoryOp:  # CUstreamBatchMemOpParams
    uint64_t kind, address, value
    uint64_t padding[3]


cdef inline MemoryOp memory_op(int kind, uint64_t page, uint64_t ticket) noexcept nogil:
    cdef MemoryOp op
    memset(&op, 0, sizeof(MemoryOp))
    op.kind, op.address, op.value = kind, page + (ticket >> 32) * 4, ticket & <uint64_t>0xFFFFFFFF
    return op


cdef int queue_signal(State *ring, Call *call, uint64_t ticket) noexcept nogil:
    """With the GPU current. Like the next, it returns the driver's status."""
    cdef MemoryOp op = memory_op(WRITE_OP, call.pages[ring.rank], ticket)
    return call.driver.batch_memory_ops(call.stream, 1, &op, 0)


cdef int queue_waits(State *ring, Call *call, bint for_executors) noexcept nogil:
    """Have the call's stream wait until the other ranks' arrays are ready, or until the other executors are done."""
    cdef MemoryOp ops[MAX_RANKS]
    cdef Slot *slot
    cdef int rank, count = 0, status
    for rank in range(ring.size):
        slot = slot_of(ring, call, rank)
        if rank != ring.rank and (call.shares & bit(rank) or not for_executors):
            ops[count] = memory_op(WAIT_OP, call.pages[rank], slot.done_ticket if for_executors else slot.ticket)
            count += 1
    if not count:
        return 0
    cdef bint entered = enter_context(call.driver)
    status = call.driver.batch_memory_ops(call.stream, count, ops, 0)
    leave_context(call.driver, entered)
    return status
