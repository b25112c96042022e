# A share of a call as launches of combine.cu, whose argument this packs as _device/cuda/kernels.py does.

cdef enum:
    THREADS = 256
    VECTOR = 16
    FEW_WORDS = 96
    MANY_WORDS = 504
    FEW_BLOCKS = 1024
    ALIGNMENT = 256
    BUFFER_ID = 7  # CU_POINTER_ATTRIBUTE_BUFFER_ID
    CAPTURE_RELAXED = 2
    NOT_READY = 600


cdef struct Row:
    int type, op, sources, targets
    uint64_t blocks
    void *for_few
    void *for_many  # The kernels for the two sizes of job.
    uint64_t words[3 + 2 * MAX_RANKS]

cdef struct Share:  # One that has been prepared.
    Call *call
    int owner
    Py_ssize_t start, stop  # Its rows.

cdef struct Job:
    int sources, targets
    uint64_t words[MANY_WORDS]


cdef inline bint enter_context(Driver *driver) noexcept nogil:
    """Make a GPU current. Returns whether `leave_context` has to undo that."""
    cdef void *current = NULL
    driver.get_context(&current)
    return current != driver.context and not driver.push_context(driver.context)


cdef inline void leave_context(Driver *driver, bint entered) noexcept nogil:
    cdef void *popped
    if entered:
        driver.pop_context(&popped)


cdef int query_event(Driver *driver, void *event) noexcept nogil:
    # In the default mode of capture this would ruin a graph that the program is capturing.
    cdef int mode = CAPTURE_RELAXED, status
    cdef bint entered = enter_context(driver)
    driver.exchange_capture_mode(&mode)
    status = driver.query_event(event)
    driver.exchange_capture_mode(&mode)
    leave_context(driver, entered)
    return status


@cython.final
cdef class Gpu:
    """One GPU, as its Device's `driver_table` describes it."""

    cdef Driver driver
    cdef uint64_t name
    cdef int ordinal
    cdef bint lacks_strided
    cdef readonly object device
    cdef object policy, describe_error
    cdef dict kernels
    cdef object flags  # This process's, once `pages` has the address of each rank's.
    cdef uint64_t pages[MAX_RANKS]

    def __init__(self, device, uint64_t name, policy):
        table = device.driver_table()
        cdef uint64_t *fields = <uint64_t *>&self.driver
        for index, address in enumerate((table.context, table.stream, *table.functions)):
            fields[index] = address
        self.device, self.name, self.ordinal, self.kernels = device, name, device.ordinal, {}
        self.policy, self.describe_error = policy, table.describe_error

    cdef uint64_t identify(self, uint64_t address) noexcept:
        cdef unsigned long long identity = 0
        return 0 if self.driver.pointer_attribute(&identity, BUFFER_ID, address) else identity + 1

    cdef int wait(self, bint whole_device, void *stream) noexcept:
        cdef bint entered
        cdef int status
        with nogil:
            entered = enter_context(&self.driver)
            status = self.driver.synchronize_context() if whole_device else self.driver.synchronize_stream(stream)
            leave_context(&self.driver, entered)
        return status

    cdef bint is_idle(self, void *stream) noexcept:
        cdef bint entered = enter_context(&self.driver), idle = not self.driver.query_stream(stream)
        leave_context(&self.driver, entered)
        return idle

    cdef uint64_t kernel(self, int type, int op, int words) except? 0:
        key = (type << 8 | op) << 16 | words
        function = self.kernels.get(key)
        if function is None:
            function = self.kernels[key] = self.policy.kernel(self.device, type, op, words)
        return function


@cython.final
cdef class Batch:
    """The rows of any number of shares, which go to the GPU in as few launches as their shapes allow."""

    cdef Row *rows
    cdef Py_ssize_t count, room

    def __dealloc__(self):
        free(self.rows)

    cdef int add(self, Gpu gpu, Header *header, uint64_t *pointers, int sources, int targets, uint64_t nbytes) except -1:
        cdef uint64_t joined = 0, lead = -pointers[0] % VECTOR, itemsize, count, head, vectors
        cdef int index, type = header.type, op = header.op
        cdef bint aligned = True
        cdef Row *row
        if not (nbytes and targets):
            return 0
        for index in range(sources + targets):
            joined |= pointers[index]
            aligned &= -pointers[index] % VECTOR == lead
        if sources == 1:
            # The op is never applied. Take the widest word that every pointer allows.
            joined |= nbytes
            type, op = U8 if joined & 1 else U16 if joined & 2 else U32 if joined & 4 else U64, BOR
        itemsize = ITEMSIZE[type]
        if joined % (itemsize // 2 if type >= C64 else itemsize):
            raise ValueError("a buffer is not aligned for its type")
        cdef uint64_t for_few = gpu.kernel(type, op, FEW_WORDS), for_many = 0
        if (self.count + 1) * (3 + sources + targets) > FEW_WORDS:
            for_many = gpu.kernel(type, op, MANY_WORDS)
        if self.count == self.room:
            row = <Row *>realloc(self.rows, (2 * self.room + 1) * sizeof(Row))
            if not row:
                raise MemoryError
            self.rows, self.room = row, 2 * self.room + 1
        count = nbytes // itemsize
        head = min(count, lead // itemsize) if aligned and lead % itemsize == 0 else count
        vectors = (count - head) // (VECTOR // itemsize)
        row = self.rows + self.count
        row.type, row.op, row.sources, row.targets = type, op, sources, targets
        row.for_few, row.for_many = <void *>for_few, <void *>for_many
        row.blocks = (count - vectors * (VECTOR // itemsize - 1) + THREADS - 1) // THREADS
        row.words[0], row.words[1], row.words[2] = count, head, vectors
        memcpy(row.words + 3, pointers, (sources + targets) * sizeof(uint64_t))
        self.count += 1
        return 0

    cdef int add_share(self, Gpu gpu, State *ring, Call *call, int share, uint64_t *sends, uint64_t *recvs) except -1:
        """`sends` and `recvs` say where this process reaches each rank's buffers.

        Where a call has a step for each rank, that runs at the one source or target which the others share, so that
        each byte crosses between GPUs once. Any other step is divided among the executors.
        """
        cdef uint64_t pointers[2 * MAX_RANKS]
        cdef uint64_t sources[MAX_RANKS]
        cdef Header *header = &call.header
        cdef int pattern = header.pattern, one, other, count, targets
        cdef Block part, block
        for one in range(ring.size):
            sources[one] = sources_of(ring, &slot_of(ring, call, one).header, one)
        for one in range(ring.size):
            if pattern >= GATHER and (
                not slot_of(ring, call, one).header.flags & ON_GPU or executor_of(ring, call, one) != share
            ):
                continue
            if header.op:
                if not sources[one] or (pattern == ALLREDUCE and one):
                    continue
                part = range_of(header.sent, call.shares, share, ALIGNMENT)
                block = part
                if pattern == REDUCE_SCATTER:
                    block = sent_block(ring, slot_of(ring, call, one), one)
                    part = Block(0, block.length)
                count, targets = count_bits(sources[one]), ring.size if pattern == ALLREDUCE else 1
                for other in range(count):
                    pointers[other] = sends[other] + block.offset
                for other in range(targets):
                    pointers[count + other] = recvs[one + other] + part.offset
                self.add(gpu, header, pointers, count, targets, part.length)
            elif pattern == BCAST or pattern == ALLGATHER:
                part, targets = Block(0, slot_of(ring, call, one).header.sent), 0
                if pattern == BCAST:
                    part = range_of(part.length, call.shares, share, ALIGNMENT)
                pointers[0] = sends[one] + part.offset
                for other in range(ring.size):
                    if sources[other] & bit(one):
                        targets += 1
                        pointers[targets] = recvs[other] + part.offset
                        pointers[targets] += room_for(ring, slot_of(ring, call, other), one).offset
                self.add(gpu, header, pointers, 1, targets, part.length)
            elif pattern == SCATTER:
                if sources[one]:
                    self.add_copy(gpu, ring, call, header.root, one, sends, recvs)
            else:
                for other in range(ring.size):
                    if sources[other] & bit(one):
                        self.add_copy(gpu, ring, call, one, other, sends, recvs)
        return 0

    cdef int add_copy(self, Gpu gpu, State *ring, Call *call, int source, int target, uint64_t *sends,
                      uint64_t *recvs) except -1:
        cdef uint64_t pointers[2]
        cdef Block block = sent_block(ring, slot_of(ring, call, source), target)
        pointers[0] = sends[source] + block.offset
        pointers[1] = recvs[target] + room_for(ring, slot_of(ring, call, target), source).offset
        return self.add(gpu, &call.header, pointers, 1, 1, block.length)

    cdef int run(self, Driver *driver) noexcept nogil:
        """`queue` on our own stream, and wait for that."""
        cdef bint launched = False
        cdef int status = self.queue(driver, driver.stream, &launched)
        cdef int waited = launched and driver.synchronize_stream(driver.stream)
        return status or waited

    cdef int queue(self, Driver *driver, void *stream, bint *launched) noexcept nogil:
        """Launch the rows that have blocks, in no particular order. Returns the driver's status."""
        cdef Job job
        cdef void *argument = &job
        cdef void *kernel = NULL
        cdef Row *first
        cdef Row *row
        cdef Py_ssize_t start, index
        cdef uint64_t most, least
        cdef int words, rows, status = 0
        for start in range(self.count):
            first = self.rows + start
            if status or not first.blocks:
                continue
            job.sources, job.targets, words = first.sources, first.targets, 3 + first.sources + first.targets
            most, least, rows = first.blocks, first.blocks, 0
            for index in range(start, self.count):
                row = self.rows + index
                if (rows + 1) * words > MANY_WORDS:
                    break
                if not row.blocks or row.for_few != first.for_few:
                    continue
                # Every row gets the blocks of the longest, and idle ones take time too.
                if row.sources == first.sources and row.targets == first.targets and (
                    max(most, row.blocks) < 4 * min(least, row.blocks) + FEW_BLOCKS
                ):
                    most, least, row.blocks = max(most, row.blocks), min(least, row.blocks), 0
                    memcpy(job.words + rows * words, row.words, words * sizeof(uint64_t))
                    rows += 1
                    kernel = row.for_few if rows * words <= FEW_WORDS else row.for_many
            status = driver.launch(kernel, most, rows, 1, THREADS, 1, 1, 0, stream, &argument, NULL)
            launched[0] = True
        return status
