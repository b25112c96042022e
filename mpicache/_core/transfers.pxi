# The life of a transfer: offered and copied, or staged. Nothing here needs the GIL.

cdef enum:
    # How long an offer waits to be taken, in nanoseconds, before it is staged.
    SHORT_PATIENCE = 50_000  # Something may be waiting for it to be in MPI.
    BLOCKED_PATIENCE = 20_000  # It is a blocking send that MPI might complete without its receive.
    WAITED_FOR_PATIENCE = 300_000  # Its request is waited for, and MPI might have completed it by now.
    LONG_PATIENCE = 100_000_000  # Only a receive that C code has posted, which we cannot see, could be waiting.
    MAYBE_EAGER = 256 << 10
    # A rank may never come to run a copy or to provide a bounce buffer, as the program can keep the GIL.
    GIL_PATIENCE = 1_000_000_000
    PRESENCE = 60_000  # How long a rank that has left a call is expected to be back.
    # How long an executor waits for one more copy to join a launch. Those of a collective are sure to come.
    LINGER = 10_000
    COLLECTIVE_LINGER = 30_000
    LONGEST_LINGER = 1_000_000

cdef int64_t NEVER = <int64_t>1 << 62
cdef Line *all_lines = NULL
cdef uint64_t all_transfers = 0


cdef struct Pass:  # What one pass over a line's transfers has met so far.
    int64_t now
    bint in_background, posting_is_stuck
    uint64_t unsent  # The destinations, modulo 64, of sends that are on their way into MPI.
    uint64_t offered, queued  # Local ranks.
    void *streams[2]  # The latest that were asked about, each way,
    int answers[2]  # and what they said.
    int report


cdef inline void lock_line(Line *line) noexcept nogil:
    while not try_lock(&line.lock):
        sched_yield()


cdef void add_transfer(Line *line, Transfer *transfer, int64_t now) noexcept nogil:
    transfer.since, transfer.deadline, transfer.reason_at_deadline = now, NEVER, NOT_AWAITED
    if transfer.mode != RECEIVE:
        transfer.stage = TO_SEND if not transfer.driver else TO_DOWNLOAD if transfer.reason else TO_OFFER
        if not line.is_private:
            transfer.deadline = now + LONG_PATIENCE + 4 * transfer.nbytes
    elif transfer.driver and not transfer.reason:
        transfer.stage = HELD
        line.held += 1
        stop_listening(line, transfer)
    else:
        transfer.stage = TO_POST
        if line.held:
            post_competitors(line, transfer.peer, transfer.tag, COMPETING)
    transfer.previous, transfer.next = line.last, NULL
    if line.last:
        line.last.next = transfer
    else:
        line.first = transfer
    line.last = transfer
    line.count += 1
    fetch_add(&all_transfers, 1)


cdef inline void release_offer(Line *line, Transfer *send) noexcept nogil:
    if send.holds_offer:
        # One that was withdrawn stays open until MPI has it, so that a probe can wait for it.
        if send.reason and not send.is_rescued:
            fetch_and(&tray_of(line, line.local).open, ~bit(send.slot))
        line.offers_in_use, send.holds_offer = line.offers_in_use & ~bit(send.slot), False


cdef void finish(Line *line, Transfer *transfer, Pass *run, int code) noexcept nogil:
    """`code` is MPI's. The transfer may be gone when this returns."""
    cdef Group *group = transfer.group
    cdef Completion *completion = group.completion
    (&transfer.previous.next if transfer.previous else &line.first)[0] = transfer.next
    (&transfer.next.previous if transfer.next else &line.last)[0] = transfer.previous
    line.count, transfer.stage = line.count - 1, FINISHED
    fetch_add(&all_transfers, -1)
    release_offer(line, transfer)
    if transfer.mode == RECEIVE:
        describe_arrival(&completion.status, transfer.peer, transfer.tag, transfer.moved)
        fetch_add(&group.open_receives, -1)
    completion.code = completion.code or code
    run.report |= FINISHED_SOME
    group.open -= 1
    if not group.open:
        end_group(line, group)


cdef void end_group(Line *line, Group *group) noexcept nogil:
    if group.has_request:
        mpi.complete_request(group.completion.handle)
    store_release(&group.done, True)
    store_release(&line.finished, True)


cdef void finish_cancelled(Line *line, Transfer *transfer, Pass *run) noexcept nogil:
    mpi.set_cancelled(&transfer.group.completion.status, True)
    transfer.reason, transfer.moved = UNSTAGED, 0
    finish(line, transfer, run, 0)


cdef void fail_on_gpu(Line *line, Transfer *transfer, Pass *run, int status) noexcept nogil:
    transfer.group.failure = status
    # The receiver of a rescued message is waiting for it, and can tell that it has come empty.
    if transfer.is_rescued and transfer.mode != RECEIVE:
        transfer.count, transfer.stage, transfer.group.completion.code = 0, TO_SEND, mpi.other_error
    else:
        finish(line, transfer, run, mpi.other_error)


cdef bint has_bounce(Transfer *transfer, Pass *run, uint64_t nbytes) noexcept nogil:
    if not transfer.driver or not nbytes or load_pointer(<void **>&transfer.host):
        return True
    store_release(&transfer.wanted, nbytes)
    run.report |= NEEDS_PYTHON
    # The runs of a layout are copied one by one to ordinary memory.
    cdef int64_t patience = GIL_PATIENCE if has_many_runs(&transfer.end.layout, nbytes) else GIL_PATIENCE // 50
    if not transfer.wanted_since:
        transfer.wanted_since = run.now
    if load_acquire(&transfer.needs_heap) or (run.in_background and run.now - transfer.wanted_since > patience):
        transfer.heap = <char *>malloc(nbytes)
        compare_and_swap(<uint64_t *>&transfer.host, 0, <uint64_t>transfer.heap)
        transfer.has_no_memory = not transfer.heap
    return False


cdef int state_of_copies(Transfer *transfer, Pass *run) noexcept nogil:
    """The driver's status for the stream of a copy that an earlier pass has queued."""
    cdef bint way = transfer.mode == RECEIVE
    cdef void *stream = transfer.driver.up if way else transfer.driver.down
    if run.streams[way] != stream:
        run.streams[way], run.answers[way] = stream, query_stream(transfer.driver, stream)
    return run.answers[way]


cdef void publish(Line *line, Transfer *send, bint follows_offer) noexcept nogil:
    cdef Tray *ours = tray_of(line, line.local)
    # Only on the private communicator do we know of all that MPI has been given.
    cdef bint needs_marker = line.unfenced & bit(send.local) or not (line.is_private or follows_offer)
    if needs_marker and not send_marker(line, send.local):
        send.stage, send.reason = TO_DOWNLOAD, OTHER_RECEIVE
        return
    line.serial += 1
    send.slot, send.serial, send.holds_offer, send.stage = lowest_bit(~line.offers_in_use), line.serial, True, ON_OFFER
    line.offers_in_use |= bit(send.slot)
    cdef Offer *offer = ours.offers + send.slot
    write_end(&offer.source, &send.end)
    offer.dest, offer.tag, offer.nbytes = send.local, send.tag, send.nbytes
    offer.markers = load_acquire(tray_of(line, send.local).markers_sent + line.local) & ~CLOSED
    store_release(&offer.word, offer_word(send.serial, OFFERED))
    fetch_or(&ours.open, bit(send.slot))
    store_release(&ours.published, send.serial)


cdef void withdraw(Line *line, int local, int reason) noexcept nogil:
    """Stage all the open offers to one rank, or to every one. The latest goes first, so that none can overtake."""
    cdef Transfer *each = line.last
    cdef Tray *ours = tray_of(line, line.local)
    while each:
        if each.stage <= ON_OFFER and (local < 0 or each.local == local):
            each.since = now_ns()
            if each.stage == TO_OFFER or compare_and_swap(
                &ours.offers[each.slot].word, offer_word(each.serial, OFFERED), offer_word(each.serial, WITHDRAWN)
            ):
                each.stage, each.reason = TO_DOWNLOAD, reason
            else:
                each.stage = PAIRED
        each = each.previous


cdef inline void hurry(Transfer *send, int64_t deadline, int reason) noexcept nogil:
    if deadline < send.deadline:
        send.deadline, send.reason_at_deadline = deadline, reason


cdef inline int64_t short_patience(Transfer *send) noexcept nogil:
    """A twentieth of what staging takes, or so."""
    return SHORT_PATIENCE + send.nbytes // 64


cdef bint hurry_earlier(Line *line, int dest, Transfer *later, int64_t now) noexcept nogil:
    """A send is to follow the others to `dest` in MPI. Returns whether it has to wait for any."""
    cdef Transfer *each = line.first
    cdef bint found = False
    while each != later:
        if each.stage <= TO_SEND and each.peer == dest and not each.is_rescued:
            found = True
            hurry(each, now + short_patience(each), OVERTAKEN)
        each = each.next
    return found


cdef int why_not_wait(Line *line, Transfer *send, int64_t now) noexcept nogil:
    """The reason for staging an offer now, if there is one."""
    cdef Tray *theirs = tray_of(line, send.local)
    cdef uint64_t *listening = theirs.listening
    if load_acquire(theirs.markers_sent + line.local) & CLOSED:
        return CLOSING
    if load_acquire(&send.group.completion.cancel_wanted):
        return NOT_AWAITED
    if now >= send.deadline:
        if now - send.since >= LONG_PATIENCE and send.reason_at_deadline == NOT_AWAITED:
            fetch_or(listening + line.local, ~<uint64_t>0)
        return send.reason_at_deadline
    if not (load_acquire(listening + line.local) | load_acquire(listening + MAX_RANKS)) & tag_bits(send.tag):
        send.hinted_since = 0
    elif not send.hinted_since:
        send.hinted_since = now
    elif now - send.hinted_since >= short_patience(send):
        return OTHER_RECEIVE
    return UNSTAGED


cdef void step_offer(Line *line, Transfer *send, Pass *run) noexcept nogil:
    cdef uint64_t local = bit(send.local)
    cdef int reason
    if send.stage == TO_OFFER and not (run.unsent & bit(send.peer & 63) or run.queued & local):
        if ~line.offers_in_use:
            publish(line, send, run.offered & local != 0)
        else:
            hurry(send, run.now + LONG_PATIENCE, NOT_AWAITED)
    elif send.stage == ON_OFFER and load_acquire(&tray_of(line, line.local).offers[send.slot].word) & 7 != OFFERED:
        send.stage, send.since = PAIRED, run.now
    if send.stage <= ON_OFFER:
        reason = why_not_wait(line, send, run.now)
        if reason:
            withdraw(line, send.local, reason)
            run.unsent |= bit(send.peer & 63)
        elif send.stage == ON_OFFER:
            run.offered |= local
        else:
            run.queued |= local


cdef void step_paired(Line *line, Transfer *transfer, Pass *run) noexcept nogil:
    cdef Tray *senders = tray_of(line, transfer.local if transfer.mode == RECEIVE else line.local)
    cdef uint64_t *at = &senders.offers[transfer.slot].word
    cdef uint64_t word = load_acquire(at)
    if MATCHED <= word & 7 <= MAPPING and word >> 3 == transfer.serial and run.now - transfer.since > GIL_PATIENCE:
        rescue(senders, transfer.slot, word)
    elif word >> 3 != transfer.serial or word & 7 == COPIED:
        finish(line, transfer, run, 0)
    elif word & 7 == RESCUED:
        # The sender keeps the offer until its send is matched, by when the receiver has seen this.
        transfer.is_rescued, transfer.reason, transfer.since = True, NOT_COPIED, run.now
        transfer.stage = TO_POST if transfer.mode == RECEIVE else TO_DOWNLOAD
        run.report |= FINISHED_SOME


cdef void rescue(Tray *senders, int slot, uint64_t word) noexcept nogil:
    if compare_and_swap(&senders.offers[slot].word, word, offer_word(word >> 3, RESCUED)):
        fetch_and(&senders.matched, ~bit(slot))


cdef void step_staged_send(Line *line, Transfer *send, Pass *run) noexcept nogil:
    cdef int status
    if send.stage == TO_DOWNLOAD and has_bounce(send, run, send.nbytes):
        send.stage, status = DOWNLOADING, queue_bounce(send, send.nbytes)
    elif send.stage == DOWNLOADING:
        status = state_of_copies(send, run)
        send.stage, status = DOWNLOADING if status == NOT_READY else TO_SEND, status * (status != NOT_READY)
    else:
        status = 0
    if status:
        fail_on_gpu(line, send, run, status)
        return
    if send.is_rescued:
        if send.stage == TO_SEND:
            post_send(line, send, run, SYNCHRONOUS, line.rescue_tag + send.slot, line.private_comm)
    elif send.local >= 0 and (run.offered | run.queued) & bit(send.local):
        hurry_earlier(line, send.peer, send, run.now)
        run.unsent |= bit(send.peer & 63)
    elif send.stage == TO_SEND and not run.unsent & bit(send.peer & 63):
        line.unfenced |= bit(send.local) if send.local >= 0 else 0
        post_send(line, send, run, send.mode, send.tag, line.comm)
    else:
        run.unsent |= bit(send.peer & 63)


cdef void post_send(Line *line, Transfer *send, Pass *run, int mode, int tag, intptr_t comm) noexcept nogil:
    cdef int code = mpi.send[mode](send.host, send.count, send.datatype, send.peer, tag, comm, &send.request)
    send.stage = IN_MPI
    if not send.is_rescued:
        release_offer(line, send)
    if code:
        finish(line, send, run, code)


cdef void post_receive(Line *line, Transfer *receive, Pass *run) noexcept nogil:
    cdef int code, count = receive.count
    cdef uint64_t room = receive.nbytes
    if receive.stage == PROBED and receive.datatype == mpi.byte:
        # Open MPI may write all of a message that is too long.
        count, room = min(room, receive.moved), receive.moved
    if not has_bounce(receive, run, room):
        run.posting_is_stuck |= receive.stage == TO_POST
        return
    if receive.stage == PROBED:
        code = mpi.matched_receive(receive.host, count, receive.datatype, &receive.message, &receive.request)
        receive.stage = IN_MPI
    elif receive.is_rescued:
        code = mpi.receive(receive.host, count, receive.datatype, receive.peer, line.rescue_tag + receive.slot,
                           line.private_comm, &receive.request)
        receive.stage = IN_MPI
    elif run.posting_is_stuck:
        return
    else:
        code = mpi.receive(receive.host, count, receive.datatype, receive.peer, receive.tag, line.comm, &receive.request)
        receive.stage = POSTED_TO_MPI
    if code:
        finish(line, receive, run, code)


cdef void step_in_mpi(Line *line, Transfer *transfer, Pass *run) noexcept nogil:
    cdef Status status
    cdef int code, ended = False, cancelled = False
    cdef uint64_t expected = transfer.moved
    if load_acquire(&transfer.group.completion.cancel_wanted) and not (transfer.is_cancelling or transfer.is_rescued):
        transfer.is_cancelling = transfer.mode != RECEIVE or transfer.stage == POSTED_TO_MPI
        if transfer.is_cancelling:
            mpi.cancel(&transfer.request)
    # Again and again, as a held receive with a like tag takes it back.
    if transfer.stage == POSTED_TO_MPI:
        listen(line, transfer.peer, tag_bits(transfer.tag), True)
    status = mpi.empty_status
    code = mpi.test(&transfer.request, &ended, &status)
    if not (code or ended):
        return
    if transfer.stage == POSTED_TO_MPI and line.is_private:
        listen(line, transfer.peer, tag_bits(transfer.tag), False)
    if transfer.is_cancelling and not code:
        mpi.test_cancelled(&status, &cancelled)
    if cancelled:
        finish_cancelled(line, transfer, run)
        return
    if transfer.mode == RECEIVE:
        transfer.moved = bytes_in(&status)
        if not transfer.is_rescued:
            transfer.peer, transfer.tag = source_in(&status), tag_in(&status)
        # MPICH over UCX can give the full length of a message that did not fit, and no error.
        if not code and max(expected, transfer.moved) > transfer.nbytes:
            code = mpi.truncation_error
        elif not code and transfer.is_rescued and transfer.moved != expected:
            code = mpi.other_error
    if transfer.mode == RECEIVE and transfer.driver != NULL and transfer.moved and not code:
        transfer.stage = TO_UPLOAD
        step_upload(line, transfer, run)
    else:
        finish(line, transfer, run, code)


cdef void step_upload(Line *line, Transfer *receive, Pass *run) noexcept nogil:
    cdef int status = NOT_READY
    if receive.stage == UPLOADING:
        status = state_of_copies(receive, run)
    elif is_unused(receive):
        receive.stage, status = UPLOADING, queue_bounce(receive, receive.moved) or NOT_READY
    if not status:
        finish(line, receive, run, 0)
    elif status != NOT_READY:
        fail_on_gpu(line, receive, run, status)


cdef int move_on(Line *line, bint in_background, bint is_starting) noexcept nogil:
    """Take every transfer as far as it can go now. It reports as `advance` does.

    While a request `is_starting`, offers are made and taken, but nothing is staged: more starts mostly follow, and the
    wait for the GPU in each would include our copies.
    """
    cdef Transfer *each = line.first
    cdef Transfer *following
    cdef Pass run
    memset(&run, 0, sizeof(Pass))
    run.now, run.in_background = now_ns(), in_background
    if line.held:
        match_held(line)
    while each:
        following = each.next
        if each.stage <= ON_OFFER:
            step_offer(line, each, &run)
        if each.has_no_memory:
            finish(line, each, &run, mpi.other_error)
        elif is_starting:
            run.unsent |= bit(each.peer & 63) if TO_DOWNLOAD <= each.stage <= TO_SEND else 0
        elif TO_DOWNLOAD <= each.stage <= TO_SEND:
            step_staged_send(line, each, &run)
        elif each.stage == PAIRED:
            step_paired(line, each, &run)
        elif each.stage == HELD and load_acquire(&each.group.completion.cancel_wanted):
            line.held -= 1
            finish_cancelled(line, each, &run)
        elif each.stage == TO_POST or each.stage == PROBED:
            post_receive(line, each, &run)
        elif each.stage == POSTED_TO_MPI or each.stage == IN_MPI:
            step_in_mpi(line, each, &run)
        elif each.stage >= TO_UPLOAD:
            step_upload(line, each, &run)
        each = following
    return run.report


cdef void run_on_host(Line *line, Transfer *transfers, int count, Group *group) noexcept nogil:
    """A blocking collective on host arrays, while the line has no transfers. It costs what the library's own does."""
    cdef Transfer *each
    cdef Status status
    cdef int index, code, ended, polls = 0
    for index in range(count):
        each = transfers + index
        if each.mode == RECEIVE:
            code = mpi.receive(each.host, each.count, each.datatype, each.peer, each.tag, line.comm, &each.request)
        else:
            code = mpi.send[each.mode](each.host, each.count, each.datatype, each.peer, each.tag, line.comm, &each.request)
        each.stage, group.completion.code = FINISHED if code else IN_MPI, group.completion.code or code
    lock_line(line)
    line.unfenced = ~<uint64_t>0
    store_release(&line.lock, 0)
    for index in range(count):
        each = transfers + index
        ended = each.stage == FINISHED
        while not ended:
            code = mpi.test(&each.request, &ended, &status)
            ended, group.completion.code, polls = ended or code, group.completion.code or code, polls + 1
            if polls % SPINS_BEFORE_CLOCK == 0 or (line.crowded and not ended):
                listen(line, mpi.any_source, tag_bits(each.tag), True)
                sched_yield()
    if count:
        listen(line, mpi.any_source, tag_bits(transfers.tag), False)
    store_release(&group.done, True)


cdef inline void be_present(Line *line, int64_t until) noexcept nogil:
    cdef Tray *ours
    if line.base and line.gpu:
        ours = tray_of(line, line.local)
        if line.helpless_until > until:
            until = 0
        # The others read this line at every poll.
        if ours.gpu != line.gpu or not -PRESENCE // 4 < until - ours.present_until < PRESENCE // 4:
            ours.gpu = line.gpu
            store_release(<uint64_t *>&ours.present_until, until)


cdef inline void wait_for_own_kernels(Line *line, int64_t since) noexcept nogil:
    """Tell the others that this rank does, and will then be at hand for copies, or with 0 that it is done."""
    if line.base and line.gpu and (since or tray_of(line, line.local).waits_since):
        store_release(<uint64_t *>&tray_of(line, line.local).waits_since, since)


cdef bint is_my_copy(Line *line, int source, Offer *offer, bint in_background, int64_t now) noexcept nogil:
    """Between two GPUs the receiver copies. Processes on one GPU take turns, so the first that is at hand does all."""
    cdef bint is_end = source == line.local or offer.dest == line.local
    cdef uint64_t gpu = offer.target.gpu
    cdef int64_t since, until
    cdef Tray *theirs
    cdef int local
    if line.own_gpu or offer.source.gpu != gpu:
        return offer.dest == line.local
    if is_end and now - offer.matched_at > KERNEL_PATIENCE:
        return True
    if in_background or not (is_end or (gpu == line.gpu and now > line.helpless_until)):
        return False
    for local in range(line.local):
        theirs = tray_of(line, local)
        since = load_acquire(<uint64_t *>&theirs.waits_since)
        until = load_acquire(<uint64_t *>&theirs.present_until)
        if theirs.gpu == gpu and (until > now or (until and since and now - since < KERNEL_PATIENCE)):
            return False
    return True


cdef bint has_copies(Line *line, bint in_background, int64_t now) noexcept nogil:
    """Whether this rank should launch now."""
    cdef uint64_t slots
    cdef bint found = False
    cdef Offer *offer
    cdef int local
    for local in range(line.size):
        slots = 0 if found else load_acquire(&tray_of(line, local).matched)
        while slots and not found:
            offer = tray_of(line, local).offers + lowest_bit(slots)
            slots &= slots - 1
            found = load_acquire(&offer.word) & 7 == MATCHED and is_my_copy(line, local, offer, in_background, now)
    if not found:
        line.lingering_since = 0
        return False
    return in_background or not lingers(line, now)


cdef bint lingers(Line *line, int64_t now) noexcept nogil:
    """Whether to wait for more copies. While a rank's kernels have their turn on the GPU, a launch would wait anyway."""
    cdef bint more_may_come = line.held
    cdef uint64_t offers = 0
    cdef int64_t since
    cdef Tray *theirs
    cdef int local
    for local in range(0 if line.own_gpu else line.size):
        theirs = tray_of(line, local)
        if theirs.gpu == line.gpu:
            offers += load_acquire(&theirs.published)
            more_may_come |= load_acquire(&theirs.open) != 0
            since = load_acquire(<uint64_t *>&theirs.waits_since)
            if since and now - since < LONGEST_LINGER:
                more_may_come, line.latest_news = True, now
    if not line.lingering_since or offers != line.offers_seen:
        line.lingering_since, line.latest_news, line.offers_seen = line.lingering_since or now, now, offers
    cdef int64_t patience = COLLECTIVE_LINGER if line.is_private else LINGER
    return more_may_come and now - line.latest_news < patience and now - line.lingering_since < LONGEST_LINGER


cdef int poll_line(Line *line, bint in_background) noexcept nogil:
    """`move_on`, unless another thread is at it. It also reports the copies that are due."""
    cdef int report
    cdef int64_t now
    if not try_lock(&line.lock):
        return 0
    report = move_on(line, in_background, False)
    now = now_ns()
    if not in_background:
        line.attended_at = now
    if line.base and line.count and line.gpu:
        if not in_background:
            be_present(line, now + PRESENCE)
        if has_copies(line, in_background, now):
            report |= NEEDS_LAUNCH
    store_release(&line.lock, 0)
    return report


cdef int poll_lines(Line *other_than, bint in_background) noexcept nogil:
    """In the background, only the lines that no call has touched for a tick."""
    cdef Line *line = <Line *>load_pointer(<void **>&all_lines)
    cdef int report = 0
    cdef int64_t since = now_ns() - TICK_NS if in_background else NEVER
    while line:
        if line != other_than and load_acquire(&line.count) and <int64_t>load_acquire(<uint64_t *>&line.attended_at) < since:
            report |= poll_line(line, in_background)
        line = line.next
    return report
