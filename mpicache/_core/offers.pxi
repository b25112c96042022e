# The layout of a channel in shared memory, and what a rank keeps of it for itself.

cdef enum:
    MAX_AXES = 5
    OFFERS = 64  # A set of them is one word.

cdef enum:  # The states of an offer.
    WITHDRAWN, OFFERED, TAKEN, MATCHED
    MAPPING  # An executor has claimed it, but needs the GIL, which it may never get back.
    COPYING, COPIED
    RESCUED  # It was matched, but cannot be copied. So its data is staged, on the private communicator.

cdef enum:  # The stages of a transfer.
    TO_OFFER, ON_OFFER, TO_DOWNLOAD, DOWNLOADING, TO_SEND  # Of a send.
    HELD, TO_POST, POSTED_TO_MPI  # Of a receive that has no message. MPI does not know of one that is held.
    PAIRED, PROBED
    IN_MPI, TO_UPLOAD, UPLOADING, FINISHED

cpdef enum Mode:
    STANDARD, SYNCHRONOUS, BUFFERED, RECEIVE

cpdef enum Reason:  # Why a transfer is staged. _engine/channels has the words.
    UNSTAGED
    APART
    NOT_EXPORTED
    NO_KERNEL
    NO_THREAD
    NOT_AWAITED
    OTHER_RECEIVE
    OVERTAKEN
    COMPETING
    SENT_BY_MPI
    NOT_COPIED
    CLOSING


cdef struct Axis:
    int64_t length, stride

cdef struct Layout:  # As in _device/strides.py.
    uint64_t address, run, depth
    Axis axes[MAX_AXES]

cdef struct End:  # One end of a message on a GPU.
    Layout layout
    uint64_t gpu
    Place place  # Its address is the layout's lowest.
    uint64_t padding[2]

cdef struct Offer:  # A send that MPI does not know of. The receiver fills in its target.
    uint64_t word  # Its serial number and its state.
    int dest, tag
    uint64_t nbytes, markers
    int64_t matched_at
    uint64_t padding[3]
    End source, target

cdef struct Tray:  # What one rank publishes. Ranks are numbered within their node here.
    uint64_t published, open  # The latest serial number, and the offers that are OFFERED or being staged.
    uint64_t padding0[6]
    uint64_t matched
    uint64_t padding1[7]
    int64_t present_until  # It will soon run the copies on this GPU.
    uint64_t gpu
    int64_t waits_since  # For its own kernels, in a call that is about to post. Else 0.
    uint64_t padding2[5]
    # By source, and last for any: the tags, modulo 64, for which a receive of MPI's may be waiting.
    uint64_t listening[MAX_RANKS + 8]
    uint64_t markers_sent[MAX_RANKS]  # To this rank, by source, with CLOSED.
    uint64_t markers_received[MAX_RANKS]
    End pattern  # For the test of peer access.
    Freed freed
    Offer offers[OFFERS]

cdef struct Group:  # The transfers of one call.
    uint64_t open, open_receives, done
    Completion *completion
    int failure  # The CUDA driver's.
    bint has_request

cdef struct Transfer:  # One end of a message.
    Transfer *next
    Transfer *previous
    Group *group
    int stage, mode, reason
    int peer, local, tag  # `local` is -1 unless the peer is a rank that shares memory with this one.
    End end
    uint64_t nbytes, moved
    Driver *driver  # NULL on the host.
    PyObject *gpu
    void *event  # The work that a receive follows.
    char *host  # What MPI is given: the array, or a bounce buffer.
    uint64_t wanted  # The bytes of bounce buffer that it needs.
    uint64_t needs_heap  # Python has no pinned memory for it.
    char *heap  # That stands in, also if Python does not come.
    bint has_provider, has_no_memory, is_rescued, is_cancelling, holds_offer
    int count
    intptr_t datatype, request, message
    int slot
    uint64_t serial
    int64_t since, wanted_since, deadline, hinted_since
    int reason_at_deadline

cdef struct Line:  # A rank's end of a channel.
    Line *next  # All are in one list, for the progress thread, and are reused but never freed.
    bint in_use
    uint64_t lock  # Guards all of this, and the transfers. Its holder never waits for a rank or the GIL.
    uint64_t finished
    int64_t attended_at  # When a call last touched it.
    Transfer *first
    Transfer *last
    uint64_t count, held
    char *base  # NULL without shared memory.
    intptr_t comm, private_comm
    int marker_tag, rescue_tag
    bint is_private, own_gpu, crowded, is_closed
    int local, size
    int ranks[MAX_RANKS]
    uint64_t serial, offers_in_use, unfenced, marker_posted, gpu
    intptr_t marker_requests[MAX_RANKS]
    int64_t helpless_until, lingering_since, latest_news
    uint64_t offers_seen


cdef inline Tray *tray_of(Line *line, int local) noexcept nogil:
    return <Tray *>(line.base + PREAMBLE) + local


cdef inline uint64_t offer_word(uint64_t serial, int state) noexcept nogil:
    return serial << 3 | state


cdef inline uint64_t tag_bits(int tag) noexcept nogil:
    return ~<uint64_t>0 if tag == mpi.any_tag else bit(tag & 63)


cdef inline int local_of(Line *line, int rank) noexcept nogil:
    cdef int local
    if 0 <= rank < line.size and line.ranks[rank] == rank:
        return rank
    for local in range(line.size):
        if line.ranks[local] == rank:
            return local
    return -1


cdef inline bint compete(int source, int tag, int other_source, int other_tag) noexcept nogil:
    """Whether one message can match both of two receives. A message's own envelope may stand for either."""
    return (source == other_source or source == mpi.any_source or other_source == mpi.any_source) and (
        tag == other_tag or tag == mpi.any_tag or other_tag == mpi.any_tag
    )


cdef inline void write_end(End *shared, End *end) noexcept nogil:
    """A loop mostly gives an offer the ends that it had before. Unwritten, they stay in every reader's cache."""
    if memcmp(shared, end, sizeof(End)):
        memcpy(shared, end, sizeof(End))


cdef inline void repeat(Layout *layout, int64_t count, int64_t stride) noexcept nogil:
    """As Layout.repeated, for a layout that has room for another axis, and a count above 0."""
    cdef Axis *outer = layout.axes + layout.depth - 1
    if count == 1:
        return
    if not layout.depth and stride == <int64_t>layout.run:
        layout.run *= count
    elif layout.depth and stride == outer.length * outer.stride:
        outer.length *= count
    else:
        outer[1] = Axis(count, stride)
        layout.depth += 1


cdef inline Block extent_of(Layout *layout) noexcept nogil:
    cdef Block extent = Block(layout.address, layout.run)
    cdef int64_t span
    cdef uint64_t axis
    for axis in range(layout.depth):
        span = layout.axes[axis].stride * (layout.axes[axis].length - 1)
        extent.offset += min(span, 0)
        extent.length += max(span, -span)
    return extent
