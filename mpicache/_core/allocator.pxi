# The allocator of a `cached` scope.

cdef enum:
    RECENT = 16
    WORTH_HOLDING = 32 << 10
    PER_THREAD_STREAM = 2


@cython.final
cdef class Allocator:
    """Hands a small array's pointer out again once its array has died, and asks `allocate` for any other.

    An arena keeps its `recent` pointers alive, so their death costs nothing: one that nobody else refers to is free.
    """

    cdef object allocate, find_arena, get_device, get_stream
    cdef dict arenas
    cdef Py_ssize_t small

    def __init__(self, allocate, find_arena, dict arenas, Py_ssize_t small, get_device, get_stream):
        """`arenas` caches what `find_arena` returns: the one for small arrays on the current stream, or None."""
        self.allocate, self.find_arena, self.arenas, self.small = allocate, find_arena, arenas, small
        self.get_device, self.get_stream = get_device, get_stream

    def __call__(self, Py_ssize_t nbytes):
        cdef list recent
        cdef tuple each
        cdef Py_ssize_t index
        if not 0 < nbytes < self.small:
            return self.allocate(nbytes)
        ordinal = self.get_device()
        cdef uint64_t stream = self.get_stream(ordinal).ptr
        if stream == PER_THREAD_STREAM:
            return self.allocate(nbytes)
        key = stream * 64 + <int>ordinal
        arena = self.arenas.get(key)
        recent = None if arena is None else arena.recent
        for index in range(0 if recent is None else len(recent)):
            each = recent[index]
            if <Py_ssize_t>each[0] == nbytes and is_free(each):
                pointer = each[1]
                arena.ledger.hits += 1
                return pointer
        each = None
        if recent:
            # Holding on to larger ones would make the arena grow.
            recent[:] = [entry for entry in recent if entry[0] <= WORTH_HOLDING or not is_free(entry)]
        pointer = self.allocate(nbytes)
        if arena is None:
            arena = self.find_arena()
        if arena is not None and arena.has_piece(pointer.ptr):
            self.arenas[key], recent = arena, arena.recent
            recent.insert(0, (nbytes, pointer, pointer.mem))
            del recent[RECENT:]
        return pointer


cdef inline bint is_free(tuple entry) noexcept:
    """The entry refers to the pointer and to its memory, and the pointer to the memory."""
    return reference_count(PyTuple_GET_ITEM(entry, 1)) == 1 and reference_count(PyTuple_GET_ITEM(entry, 2)) == 2
