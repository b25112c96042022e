# The allocator of a `cached` scope.

cdef enum:
    PER_THREAD_STREAM = 2
    RECENT = 64
    TINY_PIECE = 32 << 10  # So many of these cannot fill a chunk.
    SLACK = 8  # A loop whose sizes vary gets pieces that are up to so many times too large.
    MANY_CHUNKS = 4  # From here that is allowed for any piece, as one more chunk matters little.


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
        cdef Py_ssize_t most
        if not 0 < nbytes < self.small:
            return self.allocate(nbytes)
        ordinal = self.get_device()
        cdef uint64_t stream = self.get_stream(ordinal).ptr
        if stream == PER_THREAD_STREAM:
            return self.allocate(nbytes)
        key = stream * 64 + <int>ordinal
        arena = self.arenas.get(key)
        if arena is not None:
            most = SLACK * nbytes if len(arena.chunks) >= MANY_CHUNKS else max(nbytes, min(SLACK * nbytes, TINY_PIECE))
            for piece in <list>arena.recent:
                if nbytes <= piece.size <= most and piece.is_free():
                    best, most = piece, piece.size - 1
                    if piece.size == nbytes:
                        break
        if best is not None:
            pointer = best.pointer
            # Its last holder may have added to it in place.
            if pointer.ptr == best.address:
                arena.ledger.hits += 1
                return pointer
            arena.recent.remove(best)
        if arena is not None and nbytes > TINY_PIECE:
            # The free ones may now be joined, or the arena would be too fragmented for this one.
            arena.recent[:] = [piece for piece in <list>arena.recent if piece.size <= TINY_PIECE or not piece.is_free()]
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
