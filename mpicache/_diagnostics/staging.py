"""The reasons for staging a message that have a remedy. Statistics files store them, so their text must not change."""

NOT_SET_UP = (
    "the communicator is not set up, and a message may not wait for that. "
    "Any blocking collective on buffers, or mpicache.wrap(comm), sets it up"
)
STILL_NOT_SET_UP = f"{NOT_SET_UP}. Many have gone through the host by now"
TURNED_OFF = "coll_mpicache_direct_messages is off"
RULED_OUT = "coll_mpicache_transport or coll_mpicache_control_plane rules it out"
LACKING = "a rank lacks the compiled module or a GPU"
INTERCOMMUNICATOR = "it is on an intercommunicator"
NOT_WRAPPED = "the communicator is not wrapped, or the method was called through mpi4py's class"
NOT_EXPORTED = "the array's memory is of a kind that cannot be shared"
NOT_AWAITED = "no receive into device memory came for it in time"
OTHER_RECEIVE = "the receiver is waiting with a host array, a probe, a plain communicator or too small a buffer"
OVERTAKEN = "a later message to the same rank had to go through MPI before this one's receive was posted"
COMPETING = "a receive or a probe that MPI handles could match the same message"
SENT_BY_MPI = "the sender has sent it from the host, or has staged it"
IRREGULAR = "its datatype is irregular"
PROBED = "a matched probe has taken the message from MPI"
TOO_FAR_AHEAD = "too many earlier arrays have not been received"
FEW_THREADS = "a rank runs below THREAD_MULTIPLE"

_SET_UP = "Start the program with mpicache run, or call mpicache.wrap(comm) on all ranks before the first message."
_TURN_ON = "Set coll_mpicache_direct_messages=1, unless C or Fortran code exchanges messages with the same tags."
_INSTALL = "Give every rank a GPU, and install mpicache where there is a C compiler. mpicache info shows both."
_POST_FIRST = "Post the receives first, with Irecv into device arrays, and then send."

REMEDIES = {
    NOT_SET_UP: _SET_UP,
    STILL_NOT_SET_UP: _SET_UP,
    TURNED_OFF: _TURN_ON,
    LACKING: _INSTALL,
    f"for COMM_WORLD, {NOT_SET_UP}": _SET_UP,
    f"for COMM_WORLD, {TURNED_OFF}": _TURN_ON,
    f"for COMM_WORLD, {LACKING}": _INSTALL,
    RULED_OUT: "Allow direct in coll_mpicache_transport, and leave coll_mpicache_control_plane at auto.",
    INTERCOMMUNICATOR: "Within one job, send on an intracommunicator, such as the one that Merge returns.",
    NOT_WRAPPED: "If all its ranks have mpicache, call the methods of mpicache.wrap(comm).",
    NOT_EXPORTED: "Make the arrays in ordinary device memory: not managed, pinned or from cudaMallocAsync.",
    NOT_AWAITED: _POST_FIRST,
    OVERTAKEN: _POST_FIRST,
    OTHER_RECEIVE: "Receive into a device array that is large enough, on the wrapped communicator, with no probe.",
    COMPETING: "Give host messages and probes a tag or a communicator of their own.",
    SENT_BY_MPI: "Send a device array. If the sender does, its own reason says why that was staged.",
    IRREGULAR: "Use a vector or a subarray datatype or mpicache.strided, or pack the data on the GPU first.",
    PROBED: "Send the size ahead, and receive with Recv or Irecv.",
    TOO_FAR_AHEAD: "Receive the objects sooner, or send them with ssend.",
    FEW_THREADS: "Leave mpi4py's thread level at multiple.",
}
