# Generalized requests, and the thread that completes them. Neither takes the GIL, which the program may be holding
# while it waits in C.

cdef extern from "<semaphore.h>" nogil:
    ctypedef struct sem_t:
        pass
    int sem_init(sem_t *, int, unsigned)
    int sem_post(sem_t *)
    int sem_wait(sem_t *)

cdef enum:
    TICK_NS = 250_000
    TICKS_BEFORE_SLEEP = 200

cdef State *all_states = NULL
cdef uint64_t all_requests = 0, thread_sleeps = 0, threads_stop = 0, has_errand = 0
cdef sem_t bell, errand_bell
sem_init(&bell, 0, 0)
sem_init(&errand_bell, 0, 0)


cdef int on_query(Completion *completion, void *status) noexcept nogil:
    memcpy(status, &completion.status, mpi.status_size)
    if not completion.error:
        return completion.code
    with gil:
        report_error(<object>completion.error)
    return completion.code or mpi.other_error


cdef int on_free(Completion *completion) noexcept nogil:
    # An error that nobody has taken is left, as dropping it needs the GIL.
    if fetch_add(&completion.holders, -1) == 1:
        free(completion)
    return 0


cdef int on_cancel(Completion *completion, int completed) noexcept nogil:
    store_release(&completion.cancel_wanted, True)
    return 0


cdef Completion *new_completion() except NULL:
    cdef Completion *completion = <Completion *>calloc(1, sizeof(Completion))
    if not completion:
        raise MemoryError
    completion.holders, completion.status = 1, mpi.empty_status
    return completion


cdef int start_request(Completion *completion, void *handle) except -1:
    if mpi.start_request(<void *>on_query, <void *>on_free, <void *>on_cancel, completion, handle):
        raise MemoryError("the MPI library cannot make another request")
    completion.holders, completion.handle = 2, handle_at(handle)
    return 0


cdef void set_error(Completion *completion, error) noexcept:
    Py_XDECREF(completion.error)
    completion.error = NULL
    if error is None:
        completion.code = 0
    else:
        Py_INCREF(error)
        completion.error = <PyObject *>error


cdef inline void complete(Call *call) noexcept nogil:
    if call.completion:
        mpi.complete_request(call.completion.handle)


cdef inline void wake_thread() noexcept nogil:
    full_fence()
    if load_acquire(&thread_sleeps) and exchange(&thread_sleeps, False):
        sem_post(&bell)


def serve():
    """The progress thread. It moves on the rings and channels that have requests and that no call has touched for a tick."""
    cdef State *ring
    cdef int idle = 0, report
    with nogil:
        while not load_acquire(&threads_stop):
            idle = 0 if load_acquire(&all_requests) or load_acquire(&all_transfers) else idle + 1
            if idle > TICKS_BEFORE_SLEEP:
                exchange(&thread_sleeps, True)
                full_fence()
                if not (load_acquire(&all_requests) or load_acquire(&all_transfers) or load_acquire(&threads_stop)):
                    sem_wait(&bell)
                idle = 0
            sleep_ns(TICK_NS)
            ring = <State *>load_pointer(<void **>&all_states) if load_acquire(&all_requests) else NULL
            while ring:
                if load_acquire(&ring.requests) and not exchange(&ring.attended, False) and try_lock(&ring.turn):
                    report = advance(ring, THREAD_PATIENCE)
                    store_release(&ring.turn, 0)
                    if report and not exchange(&has_errand, True):
                        sem_post(&errand_bell)
                ring = ring.next
            if load_acquire(&all_transfers) and poll_lines(NULL, True) and not exchange(&has_errand, True):
                sem_post(&errand_bell)


def next_errand():
    """Block until `serve` has found work that needs the GIL. Returns False when the threads are to stop."""
    with nogil:
        if not load_acquire(&threads_stop):
            sem_wait(&errand_bell)
        exchange(&has_errand, False)
    return not load_acquire(&threads_stop)


def stop_threads(bint stop):
    exchange(&threads_stop, stop)
    if stop:
        sem_post(&bell)
        sem_post(&errand_bell)
