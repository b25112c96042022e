# From a call's arguments to its record. Only valid and common arguments are read here: Python gets the rest, and
# raises the errors.

cdef enum:
    NUMPY_TYPES = 24
    OWN_OPS = 11
    CACHED_FROM = 256 << 10  # From here the memory that a plan maps beats the system's copy.
    ALL_OPERANDS = 512 << 10  # The most that one rank of a one-way reduction reads from the slots.

cdef object IN_PLACE_BUFFER, Op_type, Datatype_type, inspect_array, find_element, host_device
cdef dict elements = {}, datatypes = {}
cdef intptr_t op_handles[OWN_OPS]
cdef intptr_t latest_datatypes[2]
cdef PyObject *latest_elements[2]
cdef list numpy_elements = [None] * NUMPY_TYPES
cdef object cupy_type = None
cdef void *CURRENT_STREAM = <void *>-1  # CuPy's, which is looked up only if it matters.


@cython.final
cdef class Element:
    """A predefined type with no gaps."""

    cdef int64_t size
    cdef int type, type_in_copies, ops

    def __init__(self, size, type, type_in_copies, ops):
        self.size, self.type, self.type_in_copies, self.ops = size, type, type_in_copies, ops


cdef struct Side:  # One buffer of a call.
    bint exists, names_stream
    uint64_t address, nbytes, span
    PyObject *element
    PyObject *gpu
    void *stream


cdef inline Element element_of_code(code):
    element = elements.get(code)
    if element is None:
        element = elements[code] = find_element(code)
    return element


cdef inline int code_of_op(operation) noexcept:
    """0 unless it is one that we can apply."""
    cdef int code
    for code in range(1, OWN_OPS if type(operation) is Op_type else 0):
        if op_handles[code] == handle_of(operation):
            return code
    return 0


cdef Element element_of_datatype(datatype):
    if type(datatype) is not Datatype_type:
        return None
    cdef intptr_t handle = handle_of(datatype)
    cdef int index
    for index in range(2):
        if latest_elements[index] and latest_datatypes[index] == handle:
            return <Element>latest_elements[index]
    element = datatypes.get(handle)
    if element is None and datatype and may_use_names() and datatype.is_predefined:
        element = find_element(datatype)
    if element is not None:
        element = datatypes.setdefault(handle, element)
        latest_datatypes[1], latest_elements[1] = latest_datatypes[0], latest_elements[0]
        latest_datatypes[0], latest_elements[0] = handle, <PyObject *>element
    return element


cdef inline int64_t natural(value) except -2:
    """A count or a displacement, or -1 for anything else."""
    cdef int overflows
    cdef int64_t number
    if type(value) is not int:
        return natural(PyNumber_Index(value)) if isinstance(value, cnp.integer) else -1
    number = PyLong_AsLongLongAndOverflow(value, &overflows)
    return number if 0 <= number < <int64_t>1 << 48 else -1


cdef bint read_array(Mappings mappings, Side *side, array, datatype, bint writable) except -1:
    """Read a whole array. Its length goes to `span`. With no mappings, only NumPy's common types are read."""
    global cupy_type
    cdef Element element
    cdef int flags, axis
    cdef Gpu gpu
    side.exists = True
    element = None
    if type(array) is cnp.ndarray and cnp.PyArray_TYPE(array) < NUMPY_TYPES:
        element = numpy_elements[cnp.PyArray_TYPE(array)]
    if element is not None:
        flags = cnp.PyArray_FLAGS(array)
        if not cnp.PyArray_ISNOTSWAPPED(array) or (writable and not flags & cnp.NPY_ARRAY_WRITEABLE):
            return False
        if not flags & (cnp.NPY_ARRAY_C_CONTIGUOUS | cnp.NPY_ARRAY_F_CONTIGUOUS):
            return False
        side.address, side.span = <uint64_t>cnp.PyArray_DATA(array), element.size
        for axis in range(cnp.PyArray_NDIM(array)):
            side.span *= cnp.PyArray_DIM(array, axis)
    elif names_are_gone or mappings is None:
        return False
    elif type(array) is cupy_type and array._c_contiguous:
        data = array.data
        gpu = mappings.gpus.get(data.device_id)
        if gpu is None:
            gpu = mappings.gpus[data.device_id] = mappings.gpu_of(inspect_array(array, writable)[3])
        side.address, side.span, side.gpu = data.ptr, array.nbytes, <PyObject *>gpu
        element = element_of_code(array.dtype) if datatype is None else None
        side.stream, side.names_stream = CURRENT_STREAM, True
    else:
        side.address, side.span, code, device, stream = inspect_array(array, writable)
        element = element_of_code(code) if datatype is None else None
        if device is not host_device:
            gpu = mappings.gpu_of(device)
            side.gpu = <PyObject *>gpu
            if stream is not None:
                side.stream, side.names_stream = <void *><uint64_t>stream, True
            if cupy_type is None and type(array).__name__ == "ndarray" and type(array).__module__ == "cupy":
                cupy_type = type(array)
    if datatype is not None:
        element = element_of_datatype(datatype)
    side.element = <PyObject *>element
    return element is not None


cdef bint read_spec(Mappings mappings, Side *side, spec, bint writable, int blocks, Block *table) except -1:
    """Read a buffer spec of `blocks` blocks. With a `table` it is that of a v form."""
    cdef int64_t size, count, offset = 0
    cdef Py_ssize_t items
    array, counts, displacements, datatype = spec, None, None, None
    if type(spec) is list or type(spec) is tuple:
        items = len(spec)
        if not 2 <= items <= 4:
            return False
        array = spec[0]
        if items == 2 and type(spec[1]) is Datatype_type:
            datatype = spec[1]
        elif items == 4:
            counts, displacements, datatype = spec[1], spec[2], spec[3]
        else:
            counts, datatype = spec[1], spec[2] if items == 3 else None
            if type(counts) is tuple or (type(counts) is list and not table):
                if len(counts) != 2:
                    return False
                counts, displacements = counts
    if not read_array(mappings, side, array, datatype, writable):
        return False
    size = (<Element>side.element).size
    if table:
        return read_blocks(side, counts, displacements, size, blocks, table)
    if displacements is not None:
        offset = natural(displacements) * size
        if not 0 <= offset <= <int64_t>side.span:
            return False
        side.address += offset
        side.span -= offset
    if counts is None:
        side.nbytes = side.span
        return side.span % (size * blocks) == 0
    count = natural(counts)
    if count < 0 or <uint64_t>(count * size * blocks) > side.span:
        return False
    side.nbytes = side.span = count * size * blocks
    return True


cdef bint read_integers(values, int count, Block *table, int field) except -1:
    cdef int index
    cdef int64_t value
    if type(values) is cnp.ndarray and cnp.PyArray_NDIM(values) == 1:
        values = values.tolist()
    if not (type(values) is list or type(values) is tuple) or len(values) != count:
        return False
    for index in range(count):
        value = natural(values[index])
        if value < 0:
            return False
        (<uint64_t *>(table + index))[field] = value
    return True


cdef bint read_blocks(Side *side, counts, displacements, int64_t size, int blocks, Block *table) except -1:
    cdef uint64_t length = side.span, count = length // size
    cdef int index
    if counts is None:
        if length % size:
            return False
        for index in range(blocks):
            table[index].length = count // blocks + (<uint64_t>index < count % blocks)
    elif not read_integers(counts, blocks, table, 1):
        return False
    if displacements is not None and not read_integers(displacements, blocks, table, 0):
        return False
    side.nbytes = side.span = 0
    for index in range(blocks):
        table[index].offset = side.nbytes if displacements is None else table[index].offset * size
        table[index].length *= size
        side.nbytes += table[index].length
        if table[index].length:
            side.span = max(side.span, table[index].offset + table[index].length)
    return side.span <= length


cdef Block *tables_of(Op op) except NULL:
    if not op.call.tables:
        op.call.tables = <Block *>calloc(2 * op.ring.state.size, sizeof(Block))
        if not op.call.tables:
            raise MemoryError
    return op.call.tables


cdef bint read_buffers(Op op, Side *send, Side *recv, sendbuf, recvbuf, recvcounts) except -1:
    """Read the buffers that this rank uses, and set the call's type, its size and IN_PLACE."""
    cdef Ring ring = op.ring
    cdef Method method = op.method
    cdef Header *header = &op.call.header
    cdef int pattern = method.pattern, size = ring.state.size
    cdef bint is_root = header.root == ring.state.rank
    cdef bint sends = is_root or not (pattern == BCAST or pattern == SCATTER)
    cdef bint receives = not is_root if pattern == BCAST else is_root or not (pattern == REDUCE or pattern == GATHER)
    cdef int send_blocks = size if sends_blocks(pattern) else 1, recv_blocks = size if receives_blocks(pattern) else 1
    cdef Block *send_table = tables_of(op) if method.counted and sends_blocks(pattern) else NULL
    cdef Block *recv_table = tables_of(op) + size if method.counted and receives_blocks(pattern) else NULL
    cdef Element ours, theirs
    cdef bint in_place
    if pattern == REDUCE_SCATTER and method.counted:
        send_blocks, send_table = 1, NULL
    own = recvbuf if pattern == SCATTER else sendbuf
    in_place = sends and receives and (own is IN_PLACE_BUFFER or own is None)
    if in_place and pattern == SCATTER:
        receives = False
    elif in_place:
        sends, recv_blocks = False, max(send_blocks, recv_blocks)
    if sends and not read_spec(ring.executor, send, sendbuf, False, send_blocks, send_table):
        return False
    if receives and not read_spec(ring.executor, recv, recvbuf, True, recv_blocks, recv_table):
        return False
    ours, theirs = <Element>(recv.element if receives else send.element), <Element>(send.element if sends else recv.element)
    if method.reduces:
        if ours.type != theirs.type or not ours.ops & theirs.ops & 1 << header.op:
            return False
        header.type = ours.type
        if sends and receives and pattern != REDUCE_SCATTER:
            if send.nbytes != recv.nbytes:
                return False
            in_place = send.address == recv.address
    elif (send.nbytes or recv.nbytes) and (ours.type == theirs.type or not (send.nbytes and recv.nbytes)):
        header.type = (ours if recv.nbytes else theirs).type_in_copies
    if sends and receives and not in_place and (
        send.address < recv.address + recv.span and recv.address < send.address + send.span
    ):
        return False
    if in_place:
        header.flags |= IN_PLACE
        if pattern == SCATTER:
            recv[0] = send[0]
        else:
            send[0] = recv[0]
    if pattern == REDUCE_SCATTER and method.counted:
        if not read_shares(op, send, recvcounts, ours.size):
            return False
        if not in_place and recv.nbytes != op.call.tables[ring.state.rank].length:
            return False
    elif pattern == REDUCE_SCATTER and not in_place and send.nbytes != recv.nbytes * size:
        return False
    op.nbytes = max(send.nbytes, recv.nbytes)
    if not (method.counted or in_place) and GATHER <= pattern <= ALLTOALL:
        op.nbytes = send.nbytes if pattern == ALLTOALL else (recv if pattern == SCATTER else send).nbytes * size
    return True


cdef bint read_shares(Op op, Side *send, counts, int64_t size) except -1:
    """Reduce_scatter's counts, which must cover the send buffer."""
    cdef uint64_t nbytes = send.nbytes
    return counts is not None and read_blocks(send, counts, None, size, op.ring.state.size, tables_of(op)) and (
        send.nbytes == nbytes
    )


cdef int read_buffer(Op op, Side *side, buffer, Block *table) except -1:
    cdef Gpu gpu
    if buffer is None:
        return 0
    side.exists, side.address, side.nbytes, side.span = True, buffer.address, buffer.nbytes, buffer.span
    if buffer.device is not host_device:
        gpu = op.ring.executor.gpu_of(buffer.device)
        side.gpu = <PyObject *>gpu
    for index, part in enumerate(buffer.parts() if table else ()):
        table[<int>index] = Block(<int64_t>part.offset, part.nbytes)
    return 0


cdef int read_call(Op op, call, bint may_leave) except -1:
    """Read a _calls.Call."""
    cdef Side send, recv
    cdef int pattern = op.method.pattern, size = op.ring.state.size
    cdef bint counted = op.method.counted
    memset(&send, 0, sizeof(Side))
    memset(&recv, 0, sizeof(Side))
    op.nbytes, op.call.header.root = call.nbytes, -1 if call.root is None else call.root
    read_buffer(op, &send, call.send, tables_of(op) if counted and pattern in (SCATTER, ALLTOALL) else NULL)
    read_buffer(op, &recv, call.recv, tables_of(op) + size if counted and receives_blocks(pattern) else NULL)
    if call.counts is not None:
        read_shares(op, &send, list(call.counts), call.first.element.size)
    if call.in_place:
        op.call.header.flags |= IN_PLACE
    lay_out(op, &send, &recv)
    return place(op, &send, &recv, may_leave)


cdef int lay_out(Op op, Side *send, Side *recv) except -1:
    """Turn two buffers into blocks. In place, both are the one buffer."""
    cdef Call *call = &op.call
    cdef Header *header = &call.header
    cdef int pattern = header.pattern, rank = op.ring.state.rank, size = op.ring.state.size
    cdef bint counted = op.method.counted
    cdef Block own
    if header.flags & IN_PLACE:
        if pattern == GATHER:
            memset(send, 0, sizeof(Side))
        elif pattern == SCATTER:
            memset(recv, 0, sizeof(Side))
        elif pattern == ALLGATHER:
            own = call.tables[size + rank] if counted else Block(rank * (recv.nbytes // size), recv.nbytes // size)
            send.address, send.nbytes, send.span = send.address + own.offset, own.length, own.length
        elif pattern == ALLTOALL and counted:
            memcpy(call.tables, call.tables + size, size * sizeof(Block))
        elif pattern == REDUCE_SCATTER:
            recv.nbytes = recv.span = call.tables[rank].length if counted else send.nbytes // size
    header.sent, header.room, call.outgoing = send.nbytes, recv.nbytes, send.nbytes
    if send.exists and sends_blocks(pattern):
        header.flags |= SEND_TABLE if counted else 0
        header.sent //= 1 if counted else size
    if recv.exists and receives_blocks(pattern):
        header.flags |= RECV_TABLE if counted else 0
        header.room //= 1 if counted else size
    header.flags |= UNEVEN if op.method.uneven else 0
    call.send.address, call.recv.address = send.address, recv.address
    call.reads = Block(send.address, send.span)
    call.writes = Block(recv.address, recv.span if sources_of(op.ring.state, header, rank) else 0)
    return 0


cdef int place(Op op, Side *send, Side *recv, bint may_leave) except -1:
    """Say where the buffers are, and how the others can reach them."""
    cdef Ring ring = op.ring
    cdef Limits *limits = &ring.state.limits
    cdef Call *call = &op.call
    cdef Header *header = &call.header
    cdef PyObject *gpu = send.gpu if send.nbytes and send.gpu else recv.gpu if recv.nbytes else NULL
    cdef int64_t inline_up_to = limits.inline_up_to
    cdef bint keeps = (header.pattern == GATHER or header.pattern == REDUCE) and header.root == ring.state.rank
    cdef char probe
    if header.flags & OUTSIDE:
        return 0
    if not (send.nbytes or recv.nbytes):
        header.flags |= EMPTY
    elif send.nbytes and recv.nbytes and send.gpu != recv.gpu:
        header.flags |= ODD
    if gpu:
        op.gpu = <Gpu>gpu
    if gpu and not header.flags & ODD:
        header.flags |= ON_GPU | (NCCL_FIRST if op.method.takes_nccl and op.nbytes >= limits.nccl_from else 0)
        call.gpu = op.gpu.name
        if send.nbytes and limits.kernels:
            ring.executor.export(op.gpu, &call.send, send.span)
        if recv.nbytes and limits.kernels:
            ring.executor.export(op.gpu, &call.recv, recv.span)
    if header.op and is_one_way(header.pattern):
        inline_up_to = min(inline_up_to, <int64_t>(ALL_OPERANDS // ring.state.size // (2 if header.pattern == REDUCE else 1)))
    if not header.flags & (ODD | ON_GPU):
        if <int64_t>call.outgoing <= inline_up_to and call.outgoing and not keeps:
            header.flags |= INLINE
        if may_leave and is_one_way(header.pattern) and (header.flags & INLINE or keeps or not call.outgoing) and (
            limits.uneven_leave if op.method.uneven else op.nbytes <= min(limits.leave_up_to, inline_up_to)
        ):
            header.flags |= MAY_LEAVE
            return 0
        if op.nbytes >= CACHED_FROM and op.nbytes > limits.lenient_up_to and not (op.method.uneven or names_are_gone):
            if ring.policy.are_cached(send.address if send.nbytes else 0, recv.address if recv.nbytes else 0):
                header.flags |= CACHED
        # The system cannot copy some memory, such as a driver's. That must not come to light half way.
        if header.flags & IN_PLACE and op.nbytes > max(0, inline_up_to) and (header.op or header.pattern == ALLTOALL):
            if limits.single_copy and copy_across(ring.state.processes[ring.state.rank], False, &probe, send.address, 1):
                header.flags |= ODD
            elif limits.single_copy and header.pattern == REDUCE_SCATTER and header.room:
                call.parked = <char *>malloc(header.room)
                call.recv.address = <uint64_t>call.parked
                header.flags |= 0 if call.parked else ODD
    if ring.has_exports and (gpu or op.nbytes > limits.lenient_up_to) and not names_are_gone:
        if ring.policy.tidy() and op.nbytes > limits.lenient_up_to and not op.method.uneven:
            header.flags |= ODD
    return 0
