# The layout of a ring in shared memory, and what a rank keeps of it for itself.

cdef enum:
    MAX_RANKS = 64  # A set of ranks is one word.
    MAX_SLOTS = 64
    TINY = 224
    HANDLE = 94
    WHY = 184
    MAILBOX = 62

# The values of kinds.Pattern. The ranks compare only the kind of an OPAQUE call.
cdef enum:
    OPAQUE, ALLREDUCE, REDUCE, BCAST, SCAN, EXSCAN, GATHER, SCATTER, ALLGATHER, ALLTOALL, REDUCE_SCATTER

cpdef enum Flag:
    INLINE = 1  # What it sends is in its payload.
    SEND_TABLE = 2  # The payload starts with the blocks that it sends,
    RECV_TABLE = 4  # and goes on with the places for those that it receives.
    IN_PLACE = 8
    EMPTY = 0x10  # It has no data, so its arrays count as being wherever the others' are.
    ON_GPU = 0x20
    ODD = 0x40  # Only a plan can carry its buffers.
    CACHED = 0x80  # Its host arrays are from the cache, so a plan can map them.
    NCCL_FIRST = 0x100  # It prefers NCCL, if every rank has a GPU of its own.
    NONBLOCKING = 0x200  # Another rank may run its share.
    UNREADY = 0x400  # Its arrays are in use until it sets `ready`.
    MAY_LEAVE = 0x800  # It waits only for the ranks that send to it, if they may leave too.
    OUTSIDE = 0x1000  # The MPI library runs it, and the record is only to be compared.
    STREAM = 0x2000
    REFUSED = 0x4000  # Its arguments were refused. The payload says why.
    UNEVEN = 0x8000

cpdef enum Route:
    UNDECIDED
    FROM_SLOTS  # Each rank computes its own result from the payloads.
    SPLIT  # Each rank reduces one range of the payloads, and all copy the ranges.
    SINGLE_COPY  # Each rank runs a share of the steps with process_vm_readv and process_vm_writev.
    KERNEL  # One rank on each GPU runs a share of the steps.
    DISMISSED  # This rank has nothing to do here, as its call is refused, or it has turned to the library.
    # Python takes over from here on.
    UPLOAD  # The root of a Bcast has left its data, and this rank's array is on a GPU.
    MISMATCH
    FAILED
    # These go on collectively, so they are handed over in the order of the calls.
    LIBRARY
    PLANNED
    NCCL  # As PLANNED, but every rank has a GPU of its own, and prefers NCCL.
    REPLANNED  # A rank was unable to run its share.
    POLLED  # One of those four, but in the library's nonblocking form, as some rank has no thread.

cdef enum:  # The states of a share.
    FREE, ABLE, CLAIMED, DONE, UNABLE, BROKEN

cdef enum:  # The stages of a call on this rank.
    QUEUED, POSTED, JUDGED, RESOLVED


cdef struct Block:
    uint64_t offset, length

cdef struct Header:
    uint8_t pattern, op, type, kind
    uint16_t flags
    int8_t root
    uint8_t has_no_thread  # It cannot go on with a request later. If that is ODD, it has posted it to the library.
    uint64_t sent, room  # The bytes in one block, or in all those of a table.

cdef struct Place:
    uint64_t address
    uint64_t identity, base, size  # Its allocation on a GPU. The identity is 0 if that cannot be exported.
    uint16_t handle_length
    char handle[HANDLE]

# A call that is small touches only the first cache line. Nothing in a slot is reset: numbers tell new from old.
cdef struct Slot:
    uint64_t number  # One more than the call's, written last.
    Header header
    char payload[TINY]  # If it is longer, it is in the rank's circular buffer, and its offset is here.
    uint64_t share  # The call's number, and the state of this rank's share. Any rank may change it.
    char why[WHY]  # What broke that share.
    uint64_t ready, gpu
    uint64_t ticket, done_ticket  # Of a stream-ordered call.
    uint64_t padding[4]
    Place send, recv

cdef struct Freed:  # A rank's exported allocations that have since been freed.
    uint64_t count, unused
    uint64_t identities[MAILBOX]

cdef struct Desk:  # What a rank publishes apart from its calls.
    uint64_t released  # It has finished reading the records of all earlier calls.
    uint64_t padding[15]
    Freed freed

cdef struct Limits:
    int64_t inline_up_to  # The bytes that a rank puts in its payload.
    int64_t leave_up_to  # The size of a one-way call that MAY_LEAVE.
    int64_t lenient_up_to  # The size of a call whose receive buffers may be too long.
    int64_t library_up_to  # Calls of this size have no record.
    int64_t library_reductions_below  # Where the slots cannot carry a host call, the library does, if it is smaller.
    int64_t library_copies_below
    int64_t native_reductions_below  # Allreduce and Reduce prefer the library below this.
    int64_t split_from
    int64_t nccl_from
    bint uneven_leave, uneven_have_record
    bint single_copy, kernels, own_gpu, sync_device
    bint crowded  # There are more ranks than cores.

cdef struct Driver:  # One GPU, and the functions of CUDA's driver.
    void *context
    void *stream
    int (*get_context)(void **) noexcept nogil
    int (*push_context)(void *) noexcept nogil
    int (*pop_context)(void **) noexcept nogil
    int (*exchange_capture_mode)(int *) noexcept nogil
    int (*synchronize_context)() noexcept nogil
    int (*synchronize_stream)(void *) noexcept nogil
    int (*query_stream)(void *) noexcept nogil
    int (*query_event)(void *) noexcept nogil
    int (*pointer_attribute)(void *, int, uint64_t) noexcept nogil
    int (*launch)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **,
                  void **) noexcept nogil
    int (*copy)(uint64_t, uint64_t, size_t, void *) noexcept nogil
    int (*copy_pitched)(void *, void *) noexcept nogil
    int (*batch_memory_ops)(void *, unsigned, void *, unsigned) noexcept nogil
    int (*is_capturing)(void *, int *) noexcept nogil
    # For messages, from the first one on: the streams to the host and from it, and the kernel of strided.cu.
    void *down
    void *up
    void *strided

cdef struct Status:  # Room for MPI's.
    int64_t words[8]

cdef struct Completion:  # The state of a generalized request, which MPI and the call both hold.
    uint64_t holders
    intptr_t handle
    PyObject *error
    int code  # MPI's, for an error that Python has not seen yet.
    uint64_t cancel_wanted
    Status status

cdef struct Call:
    Call *next
    Call *next_handed
    PyObject *op
    uint64_t number, stage, done
    int route
    Header header
    Block *tables
    char *parked  # Where the result of a large Reduce_scatter in place waits, while other shares read the input.
    uint64_t outgoing  # The bytes of all the blocks that it sends.
    Place send, recv
    Block reads, writes  # The addresses that its buffers span.
    uint64_t gpu
    uint64_t layout  # On the route NCCL, a hash of the ranks' GPUs.
    uint64_t present, shares  # Sets of ranks: those whose record has been seen, and those that have a share.
    bint is_request, is_staged, is_followed, is_handed, takes_upload, is_sloppy
    bint all_ready, in_place_anywhere, anyone_left, cannot_help
    int64_t stealable_since
    Driver *driver
    void *events[2]  # The work that an UNREADY call follows.
    Completion *completion
    # For a stream-ordered call: its stream, where that reaches each rank's flags, and the driver's status for its waits.
    void *stream
    uint64_t *pages
    uint64_t ticket
    int wait_status

cdef struct State:
    State *next  # All are in one list, for the progress thread, and are reused but never freed.
    bint in_use
    uint64_t list_lock  # Guards the list of calls, and posting.
    uint64_t turn  # Held by the one thread that moves the posted calls on.
    uint64_t requests, attended
    Call *first
    Call *last
    Call *unposted
    Call *handed  # The requests that have left the list for a progress queue, and have not ended.
    char *base
    int rank, size
    uint64_t everyone, slots, capacity, stride
    uint64_t next_number, reusable, head
    uint64_t starts[MAX_SLOTS]  # Where the circular buffer's head was before each call.
    int processes[MAX_RANKS]
    intptr_t comm
    Limits limits

cdef enum:
    PREAMBLE = 128

cdef struct Preamble:  # At the start of a ring. It is seldom written.
    uint64_t freed_count  # Of all the ranks.
    uint64_t abandoned  # One more than the number of a call that some rank has left half way.


cdef inline uint64_t bit(int rank) noexcept nogil:
    return <uint64_t>1 << rank


cdef inline uint64_t round_up(uint64_t nbytes, uint64_t step) noexcept nogil:
    return (nbytes + step - 1) // step * step


cdef inline uint64_t stride_of(uint64_t slots, uint64_t capacity) noexcept nogil:
    return round_up(sizeof(Desk) + slots * sizeof(Slot) + capacity, 128)


cdef inline Desk *desk_of(State *ring, int rank) noexcept nogil:
    return <Desk *>(ring.base + PREAMBLE + rank * ring.stride)


cdef inline Slot *slot_of(State *ring, Call *call, int rank) noexcept nogil:
    return <Slot *>(desk_of(ring, rank) + 1) + (call.number & (ring.slots - 1))


cdef inline uint64_t tables_size(State *ring, Header *header) noexcept nogil:
    return count_bits(header.flags & (SEND_TABLE | RECV_TABLE)) * ring.size * sizeof(Block)


cdef inline bint sends_blocks(int pattern) noexcept nogil:
    return pattern == SCATTER or pattern == ALLTOALL or pattern == REDUCE_SCATTER


cdef inline bint receives_blocks(int pattern) noexcept nogil:
    return pattern == GATHER or pattern == ALLGATHER or pattern == ALLTOALL


cdef inline bint is_one_way(int pattern) noexcept nogil:
    """Whether some ranks need nothing from some others."""
    return REDUCE <= pattern <= SCATTER


cdef inline uint64_t outgoing_of(State *ring, Header *header) noexcept nogil:
    return header.sent * (ring.size if sends_blocks(header.pattern) and not header.flags & SEND_TABLE else 1)


cdef inline uint64_t payload_size(State *ring, Header *header) noexcept nogil:
    return tables_size(ring, header) + (outgoing_of(ring, header) if header.flags & INLINE else 0)


cdef inline char *payload_of(State *ring, Slot *slot) noexcept nogil:
    if payload_size(ring, &slot.header) <= TINY:
        return slot.payload
    return ring.base + (<uint64_t *>slot.payload)[0]


cdef inline char *inline_data(State *ring, Slot *slot) noexcept nogil:
    return payload_of(ring, slot) + tables_size(ring, &slot.header)


cdef inline Block sent_block(State *ring, Slot *slot, int target) noexcept nogil:
    """What a rank sends to `target`, in its inline data if it has any, or else in its send buffer."""
    if slot.header.flags & SEND_TABLE:
        return (<Block *>payload_of(ring, slot))[target]
    return Block(target * slot.header.sent * sends_blocks(slot.header.pattern), slot.header.sent)


cdef inline Block room_for(State *ring, Slot *slot, int source) noexcept nogil:
    """The place in a rank's receive buffer for what `source` sends."""
    if slot.header.flags & RECV_TABLE:
        return (<Block *>payload_of(ring, slot))[source + (ring.size if slot.header.flags & SEND_TABLE else 0)]
    return Block(source * slot.header.room * receives_blocks(slot.header.pattern), slot.header.room)


cdef inline uint64_t sources_of(State *ring, Header *header, int target) noexcept nogil:
    """The ranks whose data reaches `target`, given that one's header."""
    cdef uint64_t sources = ring.everyone
    if header.pattern == BCAST:
        sources = 0 if target == header.root else bit(header.root)
    elif header.pattern == SCATTER:
        sources = bit(header.root)
    elif header.pattern == REDUCE or header.pattern == GATHER:
        sources = ring.everyone if target == header.root else 0
    elif header.pattern == SCAN or header.pattern == EXSCAN:
        sources = (bit(target) - 1) | (bit(target) if header.pattern == SCAN else 0)
    elif header.pattern == OPAQUE:
        sources = 0
    return sources & ~bit(target) if header.flags & IN_PLACE and not header.op else sources


cdef inline Block range_of(uint64_t nbytes, uint64_t shares, int share, uint64_t step) noexcept nogil:
    """The part of `nbytes` that falls to one of the ranks in the set `shares`."""
    cdef uint64_t width = round_up((nbytes + count_bits(shares) - 1) // count_bits(shares), step)
    cdef uint64_t start = min(nbytes, width * count_bits(shares & (bit(share) - 1)))
    return Block(start, min(width, nbytes - start))


cdef inline uint64_t share_word(Call *call, int state) noexcept nogil:
    return (call.number + 1) << 3 | state


cdef inline int share_state(State *ring, Call *call, int share) noexcept nogil:
    cdef uint64_t word = load_acquire(&slot_of(ring, call, share).share)
    return word & 7 if word >> 3 == call.number + 1 else FREE


cdef inline bint change_share(State *ring, Call *call, int share, int before, int state) noexcept nogil:
    """Give a share a new state, unless another rank has already moved it past `before`."""
    cdef uint64_t *at = &slot_of(ring, call, share).share
    cdef uint64_t word = load_acquire(at)
    return word <= share_word(call, before) and compare_and_swap(at, word, share_word(call, state))


cdef inline void end_share(State *ring, Call *call, int share, int state, const char *why) noexcept nogil:
    cdef Slot *slot = slot_of(ring, call, share)
    if state == BROKEN:
        snprintf(slot.why, WHY, "rank %d: %.160s", ring.rank, why)
    store_release(&slot.share, share_word(call, state))
