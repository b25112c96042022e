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
    MAX_STATUS = 64

# A handle is an int or a pointer. Either travels in one register.
cdef struct Library:
    int (*start_request)(void *, void *, void *, void *, void *) noexcept nogil
    int (*complete_request)(intptr_t) noexcept nogil
    int (*probe)(int, int, intptr_t, int *, void *) noexcept nogil
    int any_source, other_error, handle_size, status_size
    char empty_status[MAX_STATUS]

cdef Library mpi
cdef State *all_states = NULL
cdef uint64_t all_requests = 0, thread_sleeps = 0, threads_stop = 0, has_errand = 0
cdef sem_t bell, errand_bell
sem_init(&bell, 0, 0)
sem_init(&errand_bell, 0, 0)
cdef object report_error = None


def use_library(functions, int any_source, int other_error, int handle_size, bytes empty_status, report):
    """`functions` are the addresses of MPI_Grequest_start, MPI_Grequest_complete and MPI_Iprobe."""
    global report_error
    for index, address in enumerate(functions):
        (<uint64_t *>&mpi)[index] = address
    mpi.any_source, mpi.other_error, mpi.handle_size = any_source, other_error, handle_size
    mpi.status_size = min(len(empty_status), MAX_STATUS)
    memcpy(mpi.empty_status, PyBytes_AS_STRING(empty_status), mpi.status_size)
    report_error = report


cdef inline void poll_mpi(intptr_t comm) noexcept nogil:
    cdef int64_t status[MAX_STATUS]
    cdef int found
    mpi.probe(mpi.any_source, CONTROL_TAG, comm, &found, status)


cdef int on_query(Completion *completion, void *status) noexcept nogil:
    memcpy(status, mpi.empty_status, mpi.status_size)
    if not completion.error:
        return 0
    with gil:
        report_error(<object>completion.error)
    return mpi.other_error


cdef int on_free(Completion *completion) noexcept nogil:
    # An error that nobody has taken is left, as dropping it needs the GIL.
    if fetch_add(&completion.holders, -1) == 1:
        free(completion)
    return 0


cdef int on_cancel(Completion *completion, int completed) noexcept nogil:
    return 0


cdef int start_request(Call *call, void *handle) except -1:
    call.completion = <Completion *>calloc(1, sizeof(Completion))
    if not call.completion:
        raise MemoryError
    call.completion.holders = 2
    if mpi.start_request(<void *>on_query, <void *>on_free, <void *>on_cancel, call.completion, handle):
        raise MemoryError("the MPI library cannot make another request")
    call.completion.handle = (<int *>handle)[0] if mpi.handle_size == sizeof(int) else (<intptr_t *>handle)[0]
    return 0


cdef inline void complete(Call *call) noexcept nogil:
    if call.completion:
        mpi.complete_request(call.completion.handle)


cdef inline void wake_thread() noexcept nogil:
    if load_acquire(&thread_sleeps) and exchange(&thread_sleeps, False):
        sem_post(&bell)


def serve():
    """The progress thread. It moves on the rings that have requests and that no call has touched for a tick."""
    cdef State *ring
    cdef int idle = 0, report
    with nogil:
        while not load_acquire(&threads_stop):
            idle = 0 if load_acquire(&all_requests) else idle + 1
            if idle > TICKS_BEFORE_SLEEP:
                exchange(&thread_sleeps, True)
                full_fence()
                if not (load_acquire(&all_requests) or load_acquire(&threads_stop)):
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
