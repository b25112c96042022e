# The allocator of a `cached` scope.

cdef enum:
    PER_THREAD_STREAM = 2
    WORTH_HOLDING = 32 << 10

cdef Py_ssize_t RECENT = 64, SLACK = 8
def tune(r, s):
    global RECENT, SLACK
    RECENT, SLACK = r, s


@cython.final
cdef class Piece:
    """A CuPy pointer to a piece of an arena, with its memory object."""

    cdef Py_ssize_t size
    cdef object pointer, memory, address

    cdef inline bint is_free(self) noexcept:
        """Whether only this refers to the pointer, and only this and the pointer to the memory."""
        return reference_count(<PyObject *>self.pointer) == 1 and reference_count(<PyObject *>self.memory) == 2


@cython.final
cdef class Allocator:
    """Hands a small array's pointer out again once its array has died, and asks `allocate` for any other.

    An arena keeps its `recent` pieces alive, so their death costs nothing. It lets go of them before it would grow.
    """

    cdef object allocate, find_arena, get_device, get_stream
    cdef dict arenas
    cdef Py_ssize_t small

    def __init__(self, allocate, find_arena, dict arenas, Py_ssize_t small, get_device, get_stream):
        """`arenas` caches what `find_arena` returns: the one for small arrays on the current stream, or None."""
        self.allocate, self.find_arena, self.arenas, self.small = allocate, find_arena, arenas, small
        self.get_device, self.get_stream = get_device, get_stream

    def __call__(self, Py_ssize_t nbytes):
        cdef Piece piece, best = None
        if not 0 < nbytes < self.small:
            return self.allocate(nbytes)
        ordinal = self.get_device()
        cdef uint64_t stream = self.get_stream(ordinal).ptr
        if stream == PER_THREAD_STREAM:
            return self.allocate(nbytes)
        key = stream * 64 + <int>ordinal
        arena = self.arenas.get(key)
        if arena is not None:
            for piece in <list>arena.recent:
                if nbytes <= piece.size <= SLACK * nbytes and (best is None or piece.size < best.size) and piece.is_free():
                    best = piece
                    if piece.size == nbytes:
                        break
        if best is not None:
            pointer = best.pointer
            # Its last holder may have added to it in place.
            if pointer.ptr == best.address:
                arena.ledger.hits += 1
                return pointer
            arena.recent.remove(best)
        if arena is not None and nbytes > WORTH_HOLDING:
            # The free ones may now be joined, or the arena would be too fragmented for this one.
            arena.recent[:] = [piece for piece in <list>arena.recent if piece.size <= WORTH_HOLDING or not piece.is_free()]
        piece = Piece.__new__(Piece)
        piece.size, piece.pointer = nbytes, self.allocate(nbytes)
        if arena is None:
            arena = self.find_arena()
        if arena is not None and arena.has_piece(piece.pointer.ptr):
            piece.memory, piece.address, self.arenas[key] = piece.pointer.mem, piece.pointer.ptr, arena
            arena.recent.append(piece)
            if len(arena.recent) > RECENT:
                del arena.recent[0]
        return piece.pointer
