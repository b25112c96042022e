# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""The compiled hot path. It links to neither MPI nor CUDA: Python hands it the addresses of their functions.

docs/architecture.md describes the protocol, and tests/model/slots.pml is its model.
"""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.number cimport PyNumber_Index
from cpython.object cimport PyObject, PyObject_TypeCheck, PyTypeObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_New, PyTuple_SET_ITEM
from libc.errno cimport ENOMEM
from libc.limits cimport INT_MAX
from libc.stdint cimport int8_t, int64_t, intptr_t, uint8_t, uint16_t, uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free, malloc, realloc
from libc.string cimport memcmp, memcpy, memmove, memset, strerror

from collections import deque

cnp.import_array()

cdef extern from "Python.h":
    Py_ssize_t reference_count "Py_REFCNT"(PyObject *)
    object vectorcall "PyObject_Vectorcall"(object function, PyObject **arguments, size_t count, PyObject *names)

cdef extern from "method.h":
    object new_method(void *body, object data)

cdef extern from "platform.h" nogil:
    uint64_t load_acquire(uint64_t *at)
    void store_release(uint64_t *at, uint64_t value)
    void *load_pointer "load_acquire"(void **at)
    void store_pointer "store_release"(void **at, void *value)
    uint64_t exchange(uint64_t *at, uint64_t value)
    void *exchange_pointer "exchange"(void **at, void *value)
    uint64_t fetch_add(uint64_t *at, int64_t value)
    uint64_t fetch_or(uint64_t *at, uint64_t value)
    uint64_t fetch_and(uint64_t *at, uint64_t value)
    void full_fence()
    bint compare_and_swap(uint64_t *at, uint64_t expected, uint64_t value)
    bint try_lock(uint64_t *lock)
    void cpu_relax()
    int sched_yield()
    int64_t now_ns()
    void sleep_ns(long nanoseconds)
    int copy_across(int process, bint writes, char *here, uint64_t there, size_t nbytes)
    int count_bits "__builtin_popcountll"(uint64_t bits)
    int lowest_bit "__builtin_ctzll"(uint64_t bits)
    int calls_in_progress, signal_is_held

cdef extern from "reduce.h" nogil:
    enum: I8, U8, U16, U32, U64, F16, BF16, C64, MAX, MIN, BOR
    const uint8_t *ITEMSIZE
    void combine(int type, int op, char *out, char **sources, int count, size_t nbytes)

include "records.pxi"
include "library.pxi"
include "verdict.pxi"
include "host.pxi"
include "gpu.pxi"
include "streams.pxi"
include "protocol.pxi"
include "offers.pxi"
include "copies.pxi"
include "matching.pxi"
include "transfers.pxi"
include "progress.pxi"
include "mappings.pxi"
include "op.pxi"
include "ring.pxi"
include "executor.pxi"
include "arguments.pxi"
include "methods.pxi"
include "exchange.pxi"
include "channel.pxi"
include "guards.pxi"
include "messages.pxi"
include "shortcuts.pxi"
include "screens.pxi"
include "allocator.pxi"

globals().update({name: int(value) for kind in (Flag, Route, Mode, Reason) for name, value in kind.__members__.items()})
