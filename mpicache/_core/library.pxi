# The MPI library, as the functions and constants that Python hands over.

# A handle is an int or a pointer. Either travels in one register.
ctypedef int (*Post)(void *, int, intptr_t, int, int, intptr_t, intptr_t *) noexcept nogil

cdef struct Library:
    int (*start_request)(void *, void *, void *, void *, void *) noexcept nogil
    int (*complete_request)(intptr_t) noexcept nogil
    int (*probe)(int, int, intptr_t, int *, Status *) noexcept nogil
    Post send[3]  # By Mode.
    Post receive
    int (*matched_probe)(int, int, intptr_t, int *, intptr_t *, Status *) noexcept nogil
    int (*matched_receive)(void *, int, intptr_t, intptr_t *, intptr_t *) noexcept nogil
    int (*test)(intptr_t *, int *, Status *) noexcept nogil
    int (*cancel)(intptr_t *) noexcept nogil
    int (*free_request)(intptr_t *) noexcept nogil
    int (*test_cancelled)(Status *, int *) noexcept nogil
    int (*set_cancelled)(Status *, int) noexcept nogil
    int (*get_elements)(Status *, intptr_t, int64_t *) noexcept nogil
    int (*set_elements)(Status *, intptr_t, int64_t) noexcept nogil
    int (*type_attribute)(intptr_t, int, intptr_t *, int *) noexcept nogil
    int any_source, any_tag, no_process, other_error, truncation_error
    int handle_size, status_size, source_at, tag_at, error_at
    intptr_t byte, null_request, null_datatype
    Status empty_status

LIBRARY_FUNCTIONS = """Grequest_start Grequest_complete Iprobe Isend Issend Ibsend Irecv Improbe Imrecv Test Cancel
    Request_free Test_cancelled Status_set_cancelled Get_elements_x Status_set_elements_x Type_get_attr""".split()

cdef Library mpi
cdef Py_ssize_t handle_offset  # Where one of mpi4py's objects has its handle.
cdef object report_error = None


def use_library(functions, MPI, bytes empty_status, status_fields, report):
    """`functions` are the addresses of LIBRARY_FUNCTIONS. `status_fields` says which ints are source, tag and error."""
    global report_error, handle_offset
    for index, address in enumerate(functions):
        (<uint64_t *>&mpi)[index] = address
    mpi.any_source, mpi.any_tag, mpi.no_process = MPI.ANY_SOURCE, MPI.ANY_TAG, MPI.PROC_NULL
    mpi.other_error, mpi.truncation_error = MPI.ERR_OTHER, MPI.ERR_TRUNCATE
    mpi.handle_size, handle_offset = MPI._sizeof(MPI.Request), MPI._addressof(MPI.SUM) - id(MPI.SUM)
    mpi.byte, mpi.null_request = handle_of(MPI.BYTE), handle_of(MPI.REQUEST_NULL)
    mpi.null_datatype = handle_of(MPI.DATATYPE_NULL)
    mpi.status_size = min(<size_t>len(empty_status), sizeof(Status))
    mpi.source_at, mpi.tag_at, mpi.error_at = status_fields
    memcpy(&mpi.empty_status, PyBytes_AS_STRING(empty_status), mpi.status_size)
    report_error = report


cdef inline intptr_t handle_at(void *at) noexcept nogil:
    return (<int *>at)[0] if mpi.handle_size == sizeof(int) else (<intptr_t *>at)[0]


cdef inline void *address_in(value) noexcept:
    return <char *><PyObject *>value + handle_offset


cdef inline intptr_t handle_of(value) noexcept:
    return handle_at(address_in(value))


cdef inline void poll_mpi(intptr_t comm) noexcept nogil:
    cdef Status status
    cdef int found
    mpi.probe(mpi.any_source, CONTROL_TAG, comm, &found, &status)


cdef inline int source_in(Status *status) noexcept nogil:
    return (<int *>status)[mpi.source_at]


cdef inline int tag_in(Status *status) noexcept nogil:
    return (<int *>status)[mpi.tag_at]


cdef inline uint64_t bytes_in(Status *status) noexcept nogil:
    cdef int64_t nbytes = 0
    mpi.get_elements(status, mpi.byte, &nbytes)
    return max(nbytes, 0)


cdef inline void describe_arrival(Status *status, int source, int tag, uint64_t nbytes) noexcept nogil:
    (<int *>status)[mpi.source_at], (<int *>status)[mpi.tag_at] = source, tag
    mpi.set_elements(status, mpi.byte, nbytes)
