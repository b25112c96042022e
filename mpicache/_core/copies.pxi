# The copies of messages: launches of strided.cu, whose argument this packs as _device/cuda/kernels.py does, and the
# copies to and from bounce buffers.

cdef enum:
    STRIDED_ROWS = 16
    STRIDED_BLOCKS = 4096
    FEW_COPIES = 16  # As in _transports/selections.py.
    LONG_RUN = 256 << 10
    SMALL_UPLOAD = 32 << 10
    UNIFIED = 4  # CU_MEMORYTYPE_UNIFIED


cdef struct InWords:
    uint64_t address, depth
    Axis axes[MAX_AXES + 1]

cdef struct StridedCopy:
    uint64_t count, word
    InWords target, source

cdef struct PitchedEnd:
    uint64_t x, y, memory_type, host, address, array, pitch

cdef struct PitchedCopy:  # CUDA_MEMCPY2D
    PitchedEnd source, target
    uint64_t width, height


cdef inline uint64_t steps_of(Layout *layout) noexcept nogil:
    cdef uint64_t joined = layout.address | layout.run, axis
    for axis in range(layout.depth):
        joined |= layout.axes[axis].stride
    return joined


cdef inline void in_words(InWords *out, Layout *layout, uint64_t word, int64_t count) noexcept nogil:
    cdef uint64_t axis
    out.address, out.depth = layout.address, layout.depth + 1
    out.axes[0] = Axis(min(<int64_t>(layout.run // word), count), word)
    for axis in range(layout.depth):
        out.axes[axis + 1] = Axis(min(layout.axes[axis].length, count), layout.axes[axis].stride)


cdef void describe_copy(StridedCopy *copy, Layout *target, Layout *source, uint64_t nbytes) noexcept nogil:
    cdef uint64_t joined = steps_of(target) | steps_of(source) | nbytes | VECTOR
    copy.word = joined & -joined
    copy.count = nbytes // copy.word
    in_words(&copy.target, target, copy.word, copy.count)
    in_words(&copy.source, source, copy.word, copy.count)


cdef int launch_copies(Driver *driver, void *stream, StridedCopy *copies, int count) noexcept nogil:
    """The driver reads a whole job, so `copies` must have room for a multiple of STRIDED_ROWS."""
    cdef void *argument
    cdef uint64_t most
    cdef int row, rows, status = 0
    while count and not status:
        argument, rows, most = copies, min(count, <int>STRIDED_ROWS), 0
        for row in range(rows):
            most = max(most, copies[row].count)
        most = min(<uint64_t>STRIDED_BLOCKS, (most + THREADS - 1) // THREADS)
        status = driver.launch(driver.strided, most, rows, 1, THREADS, 1, 1, 0, stream, &argument, NULL)
        copies, count = copies + rows, count - rows
    return status


cdef int upload_run(Driver *driver, uint64_t target, uint64_t source, uint64_t nbytes) noexcept nogil:
    """As CudaStream.upload, which says why a small one is pitched."""
    cdef int64_t row = (nbytes + 3) // 4, pitch = nbytes - 2 * row
    cdef PitchedCopy copy
    if nbytes >= SMALL_UPLOAD or pitch <= row:
        return driver.copy(target, source, nbytes, driver.up)
    copy = PitchedCopy(
        PitchedEnd(0, 0, UNIFIED, 0, source, 0, pitch), PitchedEnd(0, 0, UNIFIED, 0, target, 0, pitch), row, 2
    )
    cdef int status = driver.copy_pitched(&copy, driver.up)
    copy.source.address += row
    copy.target.address += row
    return status or driver.copy_pitched(&copy, driver.up)


cdef int copy_by_runs(Transfer *transfer, uint64_t nbytes) noexcept nogil:
    cdef Layout *layout = &transfer.end.layout
    cdef Driver *driver = transfer.driver
    cdef uint64_t done = 0, index, address, axis, length
    cdef int status = 0
    while done < nbytes and not status:
        index, address, length = done // layout.run, layout.address, min(layout.run, nbytes - done)
        for axis in range(layout.depth):
            address += index % layout.axes[axis].length * layout.axes[axis].stride
            index //= layout.axes[axis].length
        if transfer.mode == RECEIVE:
            status = upload_run(driver, address, <uint64_t>transfer.host + done, length)
        else:
            status = driver.copy(<uint64_t>transfer.host + done, address, length, driver.down)
        done += length
    return status


cdef inline bint has_many_runs(Layout *layout, uint64_t nbytes) noexcept nogil:
    return nbytes // layout.run > FEW_COPIES + nbytes // LONG_RUN


cdef int queue_bounce(Transfer *transfer, uint64_t nbytes) noexcept nogil:
    """Queue the copy between the array and the bounce buffer. Returns the driver's status."""
    cdef Driver *driver = transfer.driver
    cdef Layout *layout = &transfer.end.layout
    cdef StridedCopy job[STRIDED_ROWS]
    cdef Layout packed
    cdef int mode = CAPTURE_RELAXED, status
    cdef bint entered = enter_context(driver)
    driver.exchange_capture_mode(&mode)
    if transfer.host != transfer.heap and driver.strided and has_many_runs(layout, nbytes):
        packed.address, packed.run, packed.depth = <uint64_t>transfer.host, nbytes, 0
        if transfer.mode == RECEIVE:
            describe_copy(job, layout, &packed, nbytes)
        else:
            describe_copy(job, &packed, layout, nbytes)
        status = launch_copies(driver, driver.up if transfer.mode == RECEIVE else driver.down, job, 1)
    else:
        status = copy_by_runs(transfer, nbytes)
    # The bounce buffer is about to be given up.
    if status:
        driver.synchronize_stream(driver.up if transfer.mode == RECEIVE else driver.down)
    driver.exchange_capture_mode(&mode)
    leave_context(driver, entered)
    return status


cdef int query_stream(Driver *driver, void *stream) noexcept nogil:
    cdef int mode = CAPTURE_RELAXED, status
    cdef bint entered = enter_context(driver)
    driver.exchange_capture_mode(&mode)
    status = driver.query_stream(stream)
    driver.exchange_capture_mode(&mode)
    leave_context(driver, entered)
    return status
