# From the arguments of a message, or of a collective that is made of messages, to its transfers. Only valid and common
# arguments are read here: Python gets the rest, and raises the errors.

cdef enum:
    MAX_DERIVED = 256

cpdef enum Shape:  # What a method's arguments are.
    ONE_WAY, TWO_WAY, SAME_TO_ALL, BLOCKS, COUNTED_SAME_TO_ALL, COUNTED_BLOCKS, TYPED_BLOCKS

cdef dict derived_types = {}
cdef int type_keyval
cdef bint has_type_keyval = False
cdef object Status_type, byte_datatype, describe_derived


@cython.final
cdef class Form:
    """A method that a channel can run."""

    cdef Counted counted
    cdef int shape, mode
    cdef bint blocks, neighbors
    cdef tuple names, defaults

    def __init__(self, Counted counted, int shape, int mode, bint blocks, bint neighbors, dict parameters):
        """`parameters` has the default of each, and an Ellipsis where there is none."""
        self.counted, self.shape, self.mode, self.blocks, self.neighbors = counted, shape, mode, blocks, neighbors
        self.names, self.defaults = tuple(parameters), tuple(parameters.values())


@cython.final
cdef class Derived:
    """A derived datatype. Its layout has no run unless it is regular, and has room for an axis of elements."""

    cdef int64_t size, extent
    cdef Layout layout


def connect_messages(status_type, byte, describe):
    """`describe` gives a derived datatype's size, extent and layout, and the keyval and value of its attribute."""
    global Status_type, byte_datatype, describe_derived
    Status_type, byte_datatype, describe_derived = status_type, byte, describe


cdef Derived derived_of(datatype):
    """None for any other object."""
    global type_keyval, has_type_keyval
    cdef intptr_t serial = 0
    cdef int found = False
    cdef Derived derived = None
    if type(datatype) is not Datatype_type or handle_of(datatype) == mpi.null_datatype or handle_of(datatype) in datatypes:
        return None
    if has_type_keyval and not mpi.type_attribute(handle_of(datatype), type_keyval, &serial, &found) and found:
        derived = derived_types.get(serial)
    if derived is None and not datatype.is_predefined:
        derived = Derived.__new__(Derived)
        derived.size, derived.extent, layout, type_keyval, serial = describe_derived(datatype)
        if layout is not None and len(layout.axes) < MAX_AXES:
            read_layout(&derived.layout, layout)
        if len(derived_types) >= MAX_DERIVED:
            derived_types.clear()
        derived_types[serial], has_type_keyval = derived, True
    return derived


cdef bint add_block(Exchange exchange, int mode, int peer, int tag, Side *whole, int64_t offset, int64_t count,
                    datatype) except -1:
    """Add a transfer of `count` elements, or without a datatype bytes, that start `offset` bytes into an array."""
    cdef Derived derived = None
    cdef Element element
    cdef int64_t size = 1
    if datatype is not None:
        derived = derived_of(datatype)
        element = element_of_datatype(datatype) if derived is None else None
        if derived is None and element is None:
            return False
        size = element.size if derived is None else derived.size
    if count < 0 or offset < 0 or count > INT_MAX or size > INT_MAX or count * size > INT_MAX:
        return False
    cdef Transfer *transfer = exchange.add_transfer(mode, peer, tag, count * size)
    cdef Layout *layout = &transfer.end.layout
    if not transfer.nbytes:
        return True
    if not whole.gpu:
        transfer.host = <char *>whole.address + offset
        if derived is not None:
            transfer.count, transfer.datatype = count, handle_of(datatype)
        return derived is not None or <uint64_t>offset + transfer.nbytes <= whole.span
    transfer.gpu = whole.gpu
    if derived is None:
        layout.run = transfer.nbytes
    elif derived.layout.run:
        layout[0] = derived.layout
        repeat(layout, count, derived.extent)
    else:
        return False
    layout.address += whole.address + offset
    cdef Block extent = extent_of(layout)
    return whole.address <= extent.offset and extent.offset + extent.length <= whole.address + whole.span


cdef bint add_message(Exchange exchange, Side *side, int mode, spec, peer, tag) except -1:
    """Add one end of a message, whose array must be on a GPU."""
    cdef Channel channel = exchange.channel
    cdef int rank = number_in(peer, UNREADABLE), number = number_in(tag, UNREADABLE)
    # The spec of a strided view is a subclass.
    cdef Py_ssize_t items = len(spec) if isinstance(spec, (list, tuple)) else 0
    cdef Derived derived = derived_of(spec[items - 1]) if items == 2 or items == 3 else None
    cdef int64_t count
    if rank == mpi.no_process and exchange.room == 2:
        if mode == RECEIVE:
            exchange.receives_nothing()
        return True
    if not channel.is_valid(rank, number, mode == RECEIVE):
        return False
    if derived is None:
        if not (read_spec(channel.mappings, side, spec, mode == RECEIVE, 1, NULL) and side.gpu):
            return False
        datatype, count = None, side.nbytes
    else:
        if not (read_array(channel.mappings, side, spec[0], byte_datatype, mode == RECEIVE) and side.gpu):
            return False
        if items == 2 and (derived.extent <= 0 or side.span % derived.extent):
            return False
        datatype, count = spec[items - 1], natural(spec[1]) if items == 3 else side.span // derived.extent
    if not add_block(exchange, mode, rank, number, side, 0, count, datatype):
        return False
    cdef Transfer *transfer = exchange.transfers + exchange.count - 1
    return transfer.nbytes and (<int64_t>transfer.nbytes < channel.library_from or channel.is_local(rank))


cdef bint add_typed_blocks(Exchange exchange, Side *side, int mode, spec, tuple edges, bint skips_empty) except -1:
    cdef Py_ssize_t items = len(spec) if type(spec) is list or type(spec) is tuple else 0, block
    counts = offsets = None
    if not 2 <= items <= 4:
        return False
    if items == 4:
        counts, offsets = spec[1], spec[2]
    elif items == 3:
        counts, offsets = spec[1]
    types = spec[items - 1]
    if not read_array(exchange.channel.mappings, side, spec[0], byte_datatype, mode == RECEIVE):
        return False
    # At MPI.BOTTOM only the datatypes say where the memory is.
    if not side.address:
        return False
    if len(types) != len(edges) or (items > 2 and (len(counts) != len(edges) or len(offsets) != len(edges))):
        return False
    for block, peer in edges:
        if peer == mpi.no_process:
            continue
        if types[block] is None or not add_block(
            exchange, mode, peer, exchange.channel.collective_tag, side, natural(offsets[block]) if items > 2 else 0,
            natural(counts[block]) if items > 2 else 1, types[block]
        ):
            return False
        side.nbytes += exchange.transfers[exchange.count - 1].nbytes
        if skips_empty and not exchange.transfers[exchange.count - 1].nbytes:
            exchange.count -= 1
            memset(exchange.transfers + exchange.count, 0, sizeof(Transfer))
    return True


cdef bint add_blocks(Exchange exchange, Side *side, int mode, spec, tuple edges, bint divided, bint counted) except -1:
    cdef Block table[MAX_RANKS]
    cdef Block part
    cdef int blocks = len(edges) if divided else 1, block
    if not 0 < blocks <= MAX_RANKS:
        return False
    if not read_spec(exchange.channel.mappings, side, spec, mode == RECEIVE, blocks, &table[0] if counted else NULL):
        return False
    for block, peer in edges:
        part = table[block] if counted else Block(divided * block * (side.nbytes // blocks), side.nbytes // blocks)
        if peer != mpi.no_process and not add_block(
            exchange, mode, peer, exchange.channel.collective_tag, side, part.offset, part.length, None
        ):
            return False
    return True


cdef Exchange read_collective(Channel channel, Form form, tuple arguments, Side *send, Side *recv):
    cdef tuple sources, destinations
    cdef bint counted = form.shape == COUNTED_SAME_TO_ALL or form.shape == COUNTED_BLOCKS
    cdef bint divided = form.shape == BLOCKS or form.shape == COUNTED_BLOCKS
    sources, destinations = channel.policy.neighbors if form.neighbors else channel.policy.everyone
    cdef Exchange exchange = channel.exchange(form.counted, len(sources) + len(destinations))
    if form.shape == TYPED_BLOCKS:
        if not (
            add_typed_blocks(exchange, recv, RECEIVE, arguments[1], sources, not form.neighbors)
            and add_typed_blocks(exchange, send, STANDARD, arguments[0], destinations, not form.neighbors)
        ):
            return None
    elif not (
        add_blocks(exchange, recv, RECEIVE, arguments[1], sources, True, counted)
        and add_blocks(exchange, send, STANDARD, arguments[0], destinations, divided, divided and counted)
    ):
        return None
    exchange.nbytes = send.nbytes if form.neighbors else max(send.nbytes, recv.nbytes)
    return exchange


cdef Exchange read_message(Channel channel, Form form, tuple arguments, Side *send, Side *recv):
    cdef Exchange exchange = channel.exchange(form.counted, 1 if form.shape == ONE_WAY else 2)
    cdef bint is_read
    if form.shape == TWO_WAY:
        is_read = add_message(exchange, recv, RECEIVE, arguments[3], arguments[4], arguments[5]) and add_message(
            exchange, send, STANDARD, arguments[0], arguments[1], arguments[2]
        )
    else:
        is_read = add_message(
            exchange, recv if form.mode == RECEIVE else send, form.mode, arguments[0], arguments[1], arguments[2]
        )
    return exchange if is_read and exchange.count else None


cdef bint await_producers(Exchange exchange, Side *side, bint may_follow) except -1:
    """Wait for this rank's work on an array, or else have the receives follow it. False if that fails."""
    cdef Channel channel = exchange.channel
    cdef Gpu gpu = <Gpu>side.gpu
    cdef bint whole = channel.policy.sync_device or not side.names_stream
    if side.stream == CURRENT_STREAM and (may_follow or not whole):
        side.stream = <void *><uint64_t>gpu.device.current_stream()
    if may_follow and side.names_stream and not gpu.is_idle(side.stream):
        event = gpu.device.mark(<uint64_t>side.stream, whole)
        if event is not None:
            exchange.follow(event)
        return True
    wait_for_own_kernels(channel.line, now_ns())
    return not gpu.wait(whole, side.stream)


cdef object call_in_channel(Channel channel, Form form, PyObject **given, Py_ssize_t count, PyObject *names):
    """Make a call and return its result, or return `channel` if Python has to make it."""
    cdef Side send, recv
    cdef Exchange exchange
    cdef bint is_collective = form.shape > TWO_WAY
    cdef PyObject *stream = <PyObject *>None
    cdef PyObject **takes_stream = &stream if form.blocks and form.shape != ONE_WAY else NULL
    arguments = bind(form.names, form.defaults, takes_stream, given + 1, count - 1, names)
    if arguments is None or <object>stream is not None or not (form.blocks or channel.policy.takes_requests):
        return channel
    status = arguments[len(arguments) - 1] if form.names[len(arguments) - 1] == "status" else None
    if not (status is None or isinstance(status, Status_type)):
        return channel
    memset(&send, 0, sizeof(Side))
    memset(&recv, 0, sizeof(Side))
    try:
        if is_collective:
            exchange = read_collective(channel.private, form, arguments, &send, &recv)
        else:
            exchange = read_message(channel, form, arguments, &send, &recv)
    except Exception:
        return channel
    if exchange is None or (is_collective and channel.policy.monitor.failure is not None):
        return channel
    # It may be one of JAX's, which needs a snapshot.
    if send.gpu and not (form.blocks or send.names_stream):
        return channel
    if send.gpu and recv.gpu and overlap(Block(send.address, send.span), Block(recv.address, recv.span)) and exchange.overlaps():
        return channel
    if is_collective:
        exchange.entry = [form.counted.label, exchange.nbytes, channel.policy.monitor, None]
        note(exchange.entry)
    cdef bint is_covered = send.gpu == recv.gpu and channel.policy.sync_device
    if (send.gpu and not await_producers(exchange, &send, False)) or (
        recv.gpu and not is_covered and not await_producers(exchange, &recv, not form.blocks)
    ):
        if is_collective:
            exchange.entry[3] = "failed"
        return channel
    # The arrays themselves, as the program may reuse a spec's list.
    exchange.keep = [each[0] if type(each) is list else each for each in arguments]
    if form.blocks:
        exchange.run(status)
        return None
    request = new_request()
    request._task = exchange
    exchange.start(request)
    return request
