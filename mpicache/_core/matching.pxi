# Giving messages to receives as MPI would, while it knows of only some of them. Nothing here needs the GIL.
#
# A rank posts no send to MPI while an earlier one to the same rank is on offer, so whatever MPI carries precedes every
# open offer. A marker follows it on the private communicator. Once that has arrived, so has all that MPI carries, and
# a receive for which a probe then finds nothing may take the first offer that it matches.

cdef enum:
    MARKERS_AHEAD = 64

cdef uint64_t CLOSED = <uint64_t>1 << 63


cdef void listen(Line *line, int source, uint64_t tags, bint listens) noexcept nogil:
    """Tell senders that their offers with these tags may wait in vain, or take that back."""
    cdef int local = MAX_RANKS if source == mpi.any_source else local_of(line, source)
    cdef uint64_t *word
    if local >= 0 and line.base:
        word = tray_of(line, line.local).listening + local
        if listens and ~load_acquire(word) & tags:
            fetch_or(word, tags)
        elif not listens and load_acquire(word) & tags:
            fetch_and(word, ~tags)


cdef void stop_listening(Line *line, Transfer *receive) noexcept nogil:
    cdef int local
    listen(line, mpi.any_source, tag_bits(receive.tag), False)
    for local in range(line.size):
        if receive.peer == mpi.any_source or local == receive.local:
            listen(line, line.ranks[local], tag_bits(receive.tag), False)


cdef inline void leave_held(Line *line, Transfer *receive, int stage, int reason) noexcept nogil:
    line.held -= 1
    receive.stage, receive.reason, receive.since = stage, reason, now_ns()


cdef bint post_competitors(Line *line, int source, int tag, int reason) noexcept nogil:
    """Send to MPI the held receives that precede one which it is about to get. Returns whether any is not there yet."""
    cdef Transfer *each = line.last
    cdef bint found = False
    while each:
        if (each.stage == HELD or each.stage == TO_POST) and not each.is_rescued:
            # An earlier receive may in turn compete with this one.
            found = found or compete(each.peer, each.tag, source, tag)
            if found and each.stage == HELD:
                leave_held(line, each, TO_POST, reason)
        each = each.previous
    return found


cdef Transfer *first_receive(Line *line, int source, int tag, int last_stage) noexcept nogil:
    cdef Transfer *each = line.first
    while each and not (
        HELD <= each.stage <= last_stage and not each.is_rescued and compete(each.peer, each.tag, source, tag)
    ):
        each = each.next
    return each


cdef bint send_marker(Line *line, int local) noexcept nogil:
    """False if the receiver has closed, or has long taken none, as one that only receives on the host never does."""
    cdef Tray *theirs = tray_of(line, local)
    cdef uint64_t sent = load_acquire(theirs.markers_sent + line.local)
    cdef intptr_t request = 0
    if sent & CLOSED or sent - load_acquire(theirs.markers_received + line.local) >= MARKERS_AHEAD:
        return False
    if not compare_and_swap(theirs.markers_sent + line.local, sent, sent + 1):
        return False
    if not mpi.send[<int>STANDARD](NULL, 0, mpi.byte, line.ranks[local], line.marker_tag, line.private_comm, &request):
        mpi.free_request(&request)
    line.unfenced &= ~bit(local)
    return True


cdef bint receive_markers(Line *line) noexcept nogil:
    """Returns whether all that were sent have arrived."""
    cdef Tray *ours = tray_of(line, line.local)
    cdef Status status
    cdef intptr_t *request
    cdef int local, arrived
    cdef bint complete = True
    for local in range(line.size):
        request = line.marker_requests + local
        while load_acquire(ours.markers_sent + local) & ~CLOSED > ours.markers_received[local]:
            if not line.marker_posted & bit(local):
                mpi.receive(NULL, 0, mpi.byte, line.ranks[local], line.marker_tag, line.private_comm, request)
                line.marker_posted |= bit(local)
            if not (mpi.test(request, &arrived, &status) or arrived):
                complete = False
                break
            line.marker_posted &= ~bit(local)
            store_release(ours.markers_received + local, ours.markers_received[local] + 1)
    return complete


cdef bint is_waiting(Line *line, int source, int tag, Status *status) noexcept nogil:
    cdef int found = False
    return not mpi.probe(source, tag, line.comm, &found, status) and found


cdef bint claim_message(Line *line, Transfer *receive, Status *status) noexcept nogil:
    """Take the message that a probe has found out of MPI's matching. Another thread may have been quicker."""
    cdef int found = False
    if mpi.matched_probe(source_in(status), tag_in(status), line.comm, &found, &receive.message, status) or not found:
        return False
    receive.peer, receive.tag, receive.moved = source_in(status), tag_in(status), bytes_in(status)
    receive.local = local_of(line, receive.peer)
    leave_held(line, receive, PROBED, SENT_BY_MPI)
    stop_listening(line, receive)
    return True


cdef bint probe_for_held(Line *line) noexcept nogil:
    """Give the messages that wait in MPI to the held receives. False if some cannot be given out yet."""
    cdef Transfer *each
    cdef Transfer *first
    cdef Status status
    # The oldest message is mostly for one of them, if there is any.
    while line.held:
        if not is_waiting(line, mpi.any_source, mpi.any_tag, &status):
            return True
        first = first_receive(line, source_in(&status), tag_in(&status), TO_POST)
        if not first:
            break
        if first.stage != HELD or not claim_message(line, first, &status):
            return False
    each = line.first
    while each and line.held:
        if each.stage == HELD and is_waiting(line, each.peer, each.tag, &status):
            # An earlier receive's message may have arrived since its probe.
            if first_receive(line, source_in(&status), tag_in(&status), TO_POST) != each:
                return False
            if not claim_message(line, each, &status):
                return False
        each = each.next
    return True


cdef bint take_offer(Line *line, Transfer *receive, int local, int slot, uint64_t serial) noexcept nogil:
    cdef Tray *theirs = tray_of(line, local)
    cdef Offer *offer = theirs.offers + slot
    if not compare_and_swap(&offer.word, offer_word(serial, OFFERED), offer_word(serial, TAKEN)):
        return False
    receive.peer, receive.local, receive.tag, receive.moved = line.ranks[local], local, offer.tag, offer.nbytes
    receive.slot, receive.serial = slot, serial
    leave_held(line, receive, PAIRED, UNSTAGED)
    write_end(&offer.target, &receive.end)
    offer.matched_at = receive.since
    fetch_or(&theirs.matched, bit(slot))
    fetch_and(&theirs.open, ~bit(slot))
    store_release(&offer.word, offer_word(serial, MATCHED))
    return True


cdef void match_offers(Line *line, int local) noexcept nogil:
    """Take one rank's offers, in the order in which it made them. Their fields hold only if they are then taken."""
    cdef Tray *theirs = tray_of(line, local)
    # An offer that is newer than this may have overtaken one that is not in the set.
    cdef uint64_t published = load_acquire(&theirs.published), slots = load_acquire(&theirs.open), word, key
    cdef uint64_t keys[OFFERS]
    cdef Transfer *receive
    cdef Offer *offer
    cdef int count = 0, at, slot
    while slots:
        slot = lowest_bit(slots)
        slots &= slots - 1
        word = load_acquire(&theirs.offers[slot].word)
        if word & 7 == OFFERED and word >> 3 <= published and theirs.offers[slot].dest == line.local:
            key, at = (word >> 3) * OFFERS + slot, count
            while at and keys[at - 1] > key:
                keys[at] = keys[at - 1]
                at -= 1
            keys[at] = key
            count += 1
    for at in range(count):
        offer = theirs.offers + keys[at] % OFFERS
        receive = first_receive(line, line.ranks[local], offer.tag, POSTED_TO_MPI)
        if not receive:
            continue
        if receive.stage != HELD or offer.nbytes > receive.nbytes:
            listen(line, line.ranks[local], tag_bits(offer.tag), True)
            return
        if offer.markers > tray_of(line, line.local).markers_received[local] or not is_unused(receive):
            return
        if not take_offer(line, receive, local, keys[at] % OFFERS, keys[at] // OFFERS):
            return


cdef uint64_t bytes_on_offer(Line *line, int source, int tag) noexcept nogil:
    """The size of an open offer that a receive could match, or 0."""
    cdef uint64_t slots
    cdef Offer *offer
    cdef int local
    for local in range(line.size):
        slots = load_acquire(&tray_of(line, local).open)
        while slots:
            offer = tray_of(line, local).offers + lowest_bit(slots)
            slots &= slots - 1
            if offer.dest == line.local and compete(line.ranks[local], offer.tag, source, tag):
                return offer.nbytes
    return 0


cdef bint is_unused(Transfer *receive) noexcept nogil:
    """Whether the program's earlier work on the array has ended. If the context is lost, the copy will report it."""
    if receive.event and query_event(receive.driver, receive.event) != NOT_READY:
        receive.event = NULL
    return not receive.event


cdef void match_held(Line *line) noexcept nogil:
    cdef int local
    receive_markers(line)
    if probe_for_held(line):
        for local in range(line.size):
            if line.held and load_acquire(&tray_of(line, local).open):
                match_offers(line, local)
