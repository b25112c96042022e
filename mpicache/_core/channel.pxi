# A channel, as Python sees it: the messages of one MPI communicator that involve a GPU, or are part of a collective.

cdef enum:
    FEW_TRANSFERS = 64
    SHARED_BOUNCE = 4 << 20
    TIDY_INTERVAL = 20_000_000
    HELPLESS_FOR = 1_000_000_000

cdef dict channels = {}  # Those of the program's communicators, by handle.
cdef set open_channels = set()  # Those of them that have been used.
cdef int64_t next_tidy = 0


def channel_size(int ranks):
    """The bytes of shared memory that a channel takes."""
    return round_up(PREAMBLE + ranks * sizeof(Tray), 128)


cdef Line *new_line() except NULL:
    cdef Line *line = all_lines
    while line and line.in_use:
        line = line.next
    if not line:
        line = <Line *>calloc(1, sizeof(Line))
        if not line:
            raise MemoryError
        line.next = all_lines
        store_pointer(<void **>&all_lines, line)
    line.in_use, line.is_closed = True, False
    line.serial = line.offers_in_use = line.unfenced = line.marker_posted = line.gpu = line.helpless_until = 0
    return line


@cython.final
@cython.no_gc_clear
cdef class Channel:
    """This rank's end of a channel. `policy` is a _engine.channels.Channels."""

    cdef Line *line
    cdef readonly object policy
    cdef readonly Mappings mappings
    cdef readonly Channel private
    """The channel of the private communicator, if this is that of the program's."""
    cdef dict live, gpus_by_name
    cdef set trusted
    cdef readonly int size
    cdef int highest_tag, collective_tag
    cdef public int64_t library_from
    """Messages of this size to or from another node may be for a CUDA-aware library, which Python decides."""

    def __init__(self, policy, Mappings mappings, Channel private, comm, private_comm, uint64_t address, ranks, tags,
                 int highest_tag, bint own_gpu, bint crowded):
        """`ranks` share the zeroed memory at `address`, which is 0 if there are none. `tags` are those of the markers,
        of the first rescued message and of collectives, on the private communicator."""
        cdef Line *line = new_line()
        self.line, self.policy, self.mappings, self.private = line, policy, mappings, private
        self.live, self.gpus_by_name, self.trusted = {}, {}, set()
        self.size, self.highest_tag, self.library_from = comm.size, highest_tag, NEVER
        line.comm, line.private_comm, line.is_private = handle_of(comm), handle_of(private_comm), private is None
        line.marker_tag, line.rescue_tag, self.collective_tag = tags
        line.base, line.size, line.own_gpu, line.crowded = <char *>address, len(ranks), own_gpu, crowded
        for local, rank in enumerate(ranks):
            line.ranks[<int>local] = rank
        line.local = local_of(line, comm.rank)
        if private is not None:
            channels[line.comm] = self
            forget_latest_channel()
            if address:
                mappings.share(line.base, &tray_of(line, 0).freed, sizeof(Tray), line.local, line.size)

    def __dealloc__(self):
        if self.line and not self.line.count:
            self.line.base, self.line.in_use = NULL, False

    def is_local(self, int rank):
        """Whether messages with this rank, which may be any, can stay on the GPU."""
        return self.line.size > 0 and (rank == mpi.any_source or local_of(self.line, rank) >= 0)

    cpdef bint is_valid(self, int64_t peer, int64_t tag, bint receives) except -1:
        return (0 <= peer < self.size or (receives and peer == mpi.any_source)) and (
            0 <= tag <= self.highest_tag or (receives and tag == mpi.any_tag)
        )

    cpdef Exchange exchange(self, Counted counted, int room):
        """A new one, with room for this many transfers."""
        cdef Exchange made = Exchange.__new__(Exchange)
        made.channel, made.counted, made.room, made.nbytes = self, counted, room, -1
        made.group.completion = new_completion()
        made.transfers = <Transfer *>calloc(room or 1, sizeof(Transfer))
        if not made.transfers:
            raise MemoryError
        return made

    cdef int begin(self, Exchange exchange) except -1:
        cdef Line *line = self.line
        cdef Transfer *transfer
        cdef bint threads = exchange.blocks or has_threads(), must_post = not threads
        cdef int64_t now
        cdef int index, report = 0
        if line.is_closed:
            raise self.policy.error_of(0, None)
        for index in range(exchange.count):
            transfer = exchange.transfers + index
            transfer.group, transfer.local = &exchange.group, local_of(line, transfer.peer)
            exchange.group.open_receives += transfer.mode == RECEIVE
            if transfer.gpu:
                transfer.reason = self.prepare(transfer, &exchange.transfers[index - 1].end.place if index else NULL, threads)
            # The program may free its datatype once the call has returned.
            must_post |= not (transfer.gpu or exchange.blocks)
        if self.mappings.has_new_export:
            # It may have the addresses of one that was freed, whose mapping must be closed first.
            self.mappings.has_new_export = False
            self.policy.tidy()
        if line.finished:
            self.reap()
        if not self.live:
            busy_rings.add(self)
            open_channels.add(self)
        self.live[exchange] = None
        exchange.group.open = exchange.count
        with nogil:
            lock_line(line)
            now = now_ns()
            for index in range(exchange.count):
                add_transfer(line, exchange.transfers + index, now)
            if not exchange.count:
                end_group(line, &exchange.group)
            line.attended_at = now
            be_present(line, now + PRESENCE)
            # A pass takes as long as the list is.
            if line.count <= FEW_TRANSFERS or line.count % FEW_TRANSFERS == 0:
                report = move_on(line, False, not exchange.blocks)
            wait_for_own_kernels(line, 0)
            store_release(&line.lock, 0)
            if not exchange.blocks:
                wake_thread()
        if report & NEEDS_PYTHON:
            self.attend(report, False)
        for index in range(exchange.count if must_post else 0):
            transfer = exchange.transfers + index
            while not (load_acquire(&exchange.group.done) or is_in_mpi(transfer) or (threads and transfer.gpu)):
                self.poll(False)
        return 0

    cdef int prepare(self, Transfer *transfer, Place *likely, bint threads) except -1:
        """Get a transfer on a GPU ready. Returns the reason for staging it, if there is one already.

        `likely` is that of the transfer before it in the call, which mostly has the same array.
        """
        cdef Line *line = self.line
        cdef Gpu gpu = <Gpu>transfer.gpu
        cdef Block extent = extent_of(&transfer.end.layout)
        cdef Place *place = &transfer.end.place
        cdef int reason = UNSTAGED
        if not gpu.driver.up:
            down, up = gpu.device.message_streams()
            gpu.driver.down, gpu.driver.up = <void *><uint64_t>down, <void *><uint64_t>up
        transfer.driver = &gpu.driver
        if not line.base or (transfer.local < 0 and transfer.peer != mpi.any_source):
            reason = APART
        elif not threads:
            reason = NO_THREAD
        elif transfer.mode == RECEIVE and not line.is_private and has_competitor(line.comm, transfer.peer, transfer.tag):
            reason = COMPETING
        if not (gpu.driver.strided or gpu.lacks_strided):
            if not reason or has_many_runs(&transfer.end.layout, transfer.nbytes):
                gpu.driver.strided = <void *><uint64_t>self.policy.strided_kernel(gpu.device)
                gpu.lacks_strided = not gpu.driver.strided
        if reason or gpu.lacks_strided:
            return reason or NO_KERNEL
        if line.gpu != gpu.name:
            self.gpus_by_name[gpu.name], line.gpu = gpu, gpu.name
        if likely and holds(likely, extent):
            place[0] = likely[0]
        transfer.end.gpu, place.address = gpu.name, extent.offset
        if not place.identity:
            self.mappings.export(gpu, place, extent.length)
        # At MPI.BOTTOM a layout may lie in several allocations.
        if not holds(place, extent):
            return NOT_EXPORTED
        if transfer.mode != RECEIVE and tray_of(line, line.local).pattern.gpu != gpu.name:
            self.show_pattern(gpu)
        return UNSTAGED

    cdef int show_pattern(self, Gpu gpu) except -1:
        cdef End *pattern = &tray_of(self.line, self.line.local).pattern
        cdef Place place
        memset(&place, 0, sizeof(Place))
        place.address, nbytes = self.policy.pattern(gpu.device)
        if place.address:
            self.mappings.export(gpu, &place, nbytes)
        store_release(&pattern.gpu, 0)
        pattern.place = place
        store_release(&pattern.gpu, gpu.name)
        return 0

    cdef int forget(self, Exchange exchange) except -1:
        if self.live and self.live.pop(exchange, True) is None and not self.live:
            busy_rings.discard(self)
        return 0

    cdef int reap(self) except -1:
        cdef Exchange each
        exchange(&self.line.finished, False)
        for each in list(self.live):
            if load_acquire(&each.group.done):
                each.settle()
        return 0

    cdef bint poll(self, bint in_background) except -1:
        """Returns whether any transfer remains."""
        cdef int report
        with nogil:
            report = poll_line(self.line, in_background)
        self.attend(report, in_background)
        if self.line.finished:
            self.reap()
        return len(self.live) > 0

    cdef int attend(self, int report, bint in_background) except -1:
        """Do what a report asks of the thread that has the GIL."""
        if report & (NEEDS_PYTHON | NEEDS_LAUNCH) and at_shutdown is not None:
            at_shutdown()
        if report & NEEDS_PYTHON:
            self.provide_bounces()
            with nogil:
                report |= poll_line(self.line, in_background)
        if report & NEEDS_LAUNCH and self.mappings.lock.acquire(False):
            try:
                self.launch(in_background)
            finally:
                self.mappings.lock.release()
        return 0

    cdef int provide_bounces(self) except -1:
        """Small ones share a block, as the cache takes as long for each as the rest of a small message does."""
        cdef Exchange each
        cdef Transfer *transfer
        cdef list batch = []
        cdef uint64_t total = 0
        cdef int index
        for each in list(self.live):
            for index in range(each.count):
                transfer = each.transfers + index
                if not load_acquire(&transfer.wanted) or transfer.host or transfer.has_provider:
                    continue
                transfer.has_provider = True
                if total + transfer.wanted > SHARED_BOUNCE and batch:
                    self.provide_block(batch, total)
                    batch, total = [], 0
                batch.append((each, index, total))
                total += round_up(transfer.wanted, ALIGNMENT)
        if batch:
            self.provide_block(batch, total)
        return 0

    cdef int provide_block(self, list batch, uint64_t nbytes) except -1:
        cdef Bounce bounce = Bounce.__new__(Bounce)
        cdef Exchange each = batch[0][0]
        cdef Transfer *transfer
        cdef uint64_t offset
        cdef int index = batch[0][1]
        try:
            if not names_are_gone:
                bounce.policy, bounce.device = self.policy, (<Gpu>each.transfers[index].gpu).device
                bounce.address = self.policy.bounce(each.counted.label, bounce.device, nbytes)
        finally:
            for each, index, offset in batch:
                transfer = each.transfers + index
                store_release(&transfer.needs_heap, not bounce.address)
                if bounce.address and compare_and_swap(<uint64_t *>&transfer.host, 0, bounce.address + offset):
                    each.bounces = bounce, each.bounces
        return 0

    cdef int launch(self, bint in_background) except -1:
        """Run this rank's copies on one GPU, as one batch. The caller has the lock of the mappings."""
        cdef Line *line = self.line
        cdef Claim claims[OFFERS]
        cdef StridedCopy copies[OFFERS]
        cdef Offer claimed
        cdef Offer *offer
        cdef Gpu gpu = None
        cdef Tray *theirs
        cdef uint64_t slots, word
        cdef int64_t now = now_ns()
        cdef int local, slot, count = 0, mode = CAPTURE_RELAXED
        cdef bint entered = False
        try:
            for local in range(line.size if line.base else 0):
                theirs = tray_of(line, local)
                slots = load_acquire(&theirs.matched)
                while slots and count < OFFERS:
                    slot = lowest_bit(slots)
                    slots &= slots - 1
                    offer = theirs.offers + slot
                    word = load_acquire(&offer.word)
                    if word & 7 != MATCHED or not is_my_copy(line, local, offer, in_background, now):
                        continue
                    # A new array may need a mapping closed first, which the batch may be using.
                    if gpu is not None and (offer.target.gpu != gpu.name or self.mappings.has_news()):
                        continue
                    claimed = offer[0]
                    full_fence()
                    if load_acquire(&offer.word) != word:
                        continue
                    if gpu is None:
                        gpu = self.gpus_by_name.get(claimed.target.gpu)
                        if gpu is None:
                            continue
                        entered = enter_context(&gpu.driver)
                        gpu.driver.exchange_capture_mode(&mode)
                        self.mappings.unmap_freed()
                    try:
                        if not self.describe(copies + count, gpu, local, &claimed, False):
                            if not compare_and_swap(&offer.word, word, offer_word(word >> 3, MAPPING)):
                                continue
                            word = offer_word(word >> 3, MAPPING)
                            self.describe(copies + count, gpu, local, &claimed, True)
                    except Exception as error:
                        if line.local == local or line.local == claimed.dest:
                            rescue(theirs, slot, word)
                        else:
                            line.helpless_until = now + HELPLESS_FOR
                            compare_and_swap(&offer.word, word, offer_word(word >> 3, MATCHED))
                        self.policy.note_failure(error)
                    else:
                        claims[count] = Claim(theirs, slot, word)
                        count += 1
            if count:
                with nogil:
                    run_copies(line, &gpu.driver, claims, copies, count, in_background)
        finally:
            if gpu is not None:
                try:
                    self.mappings.trim()
                finally:
                    gpu.driver.exchange_capture_mode(&mode)
                    leave_context(&gpu.driver, entered)
        return 0

    cdef bint describe(self, StridedCopy *copy, Gpu gpu, int source, Offer *offer, bint is_claimed) except -1:
        """Find both ends of a matched offer in this process. Raises if this rank cannot copy it.

        Unless it `is_claimed` its arrays may be gone by now, so this returns False if it would have to map any.
        """
        cdef Layout target = offer.target.layout, origin = offer.source.layout
        cdef End pattern
        if source != self.line.local and (self.line.own_gpu or offer.source.gpu != gpu.name):
            link = source, offer.source.gpu, gpu.name
            if link not in self.trusted:
                if not is_claimed:
                    return False
                pattern = tray_of(self.line, source).pattern
                is_shown = pattern.gpu == offer.source.gpu and pattern.place.identity
                if not self.policy.knows_link(gpu.device, self.line.ranks[source], offer.source.gpu):
                    address = self.mappings.reach(gpu, source, &pattern.place, 0) if is_shown else 0
                    self.policy.test_link(gpu.device, self.line.ranks[source], offer.source.gpu, address)
                self.trusted.add(link)
        if not self.reach(gpu, source, &offer.source.place, &origin, offer.nbytes, is_claimed):
            return False
        if not self.reach(gpu, offer.dest, &offer.target.place, &target, offer.nbytes, is_claimed):
            return False
        describe_copy(copy, &target, &origin, offer.nbytes)
        return True

    cdef inline bint reach(self, Gpu gpu, int local, Place *place, Layout *layout, uint64_t nbytes, bint maps) except -1:
        cdef uint64_t address = place.address
        if local != self.line.local:
            address = self.mappings.reach(gpu, local, place, nbytes) if maps else self.mappings.find(gpu, local, place)
        layout.address += address - place.address
        return address != 0

    cdef int await_sends(self, int dest) except -1:
        """Return when MPI has the sends to `dest` that are not matched already, as another is about to follow them."""
        cdef bint pending
        while True:
            with nogil:
                lock_line(self.line)
                pending = hurry_earlier(self.line, dest, NULL, now_ns())
                store_release(&self.line.lock, 0)
                if pending:
                    pause(self.line, False)
            if not pending:
                return 0
            self.poll(False)

    cdef int await_receives(self, int source, int tag) except -1:
        """Return when MPI has the receives that compete with one that it is about to get."""
        cdef bint pending
        # Some may have their messages here already.
        self.poll(False)
        while True:
            with nogil:
                lock_line(self.line)
                pending = post_competitors(self.line, source, tag, COMPETING)
                store_release(&self.line.lock, 0)
            if not pending:
                return 0
            self.poll(False)

    cdef int await_offered(self, int source, int tag) except -1:
        """Give the sender of an offer time to stage it, as programs expect a probe to find what was sent before a
        barrier."""
        cdef uint64_t nbytes = bytes_on_offer(self.line, source, tag)
        cdef int64_t deadline = nbytes and now_ns() + LONG_PATIENCE + nbytes
        cdef Status status
        cdef bint found = False
        while nbytes and not found and now_ns() < deadline:
            listen(self.line, source, tag_bits(tag), True)
            self.poll(False)
            nbytes = bytes_on_offer(self.line, source, tag)
            with nogil:
                pause(self.line, True)
                found = is_waiting(self.line, source, tag, &status)
        return 0

    cdef int await_downloads(self) except -1:
        """Return when MPI has the staged sends, which would otherwise be left to the progress thread."""
        cdef Transfer *each
        while True:
            with nogil:
                lock_line(self.line)
                each = self.line.first
                while each and not TO_DOWNLOAD <= each.stage <= TO_SEND:
                    each = each.next
                store_release(&self.line.lock, 0)
            if not each:
                return 0
            self.poll(False)

    def flush(self):
        """Take no more offers, and leave to MPI all that has not been matched. It waits for no other rank."""
        cdef Line *line = self.line
        cdef Transfer *each
        cdef bint pending = True
        cdef int local
        for local in range(line.size):
            fetch_or(tray_of(line, line.local).markers_sent + local, CLOSED)
        while pending:
            if self.live:
                self.poll(False)
            with nogil:
                lock_line(line)
                pending = line.base != NULL and not receive_markers(line)
                if line.base:
                    withdraw(line, -1, CLOSING)
                post_competitors(line, mpi.any_source, mpi.any_tag, CLOSING)
                each = line.first
                while each:
                    pending |= not is_in_mpi(each)
                    each = each.next
                store_release(&line.lock, 0)
        self.reap()

    def close(self):
        """After `flush`, with the lock of the mappings. The transfers that MPI has go on."""
        with nogil:
            lock_line(self.line)
            self.line.base, self.line.size, self.line.is_closed = NULL, 0, True
            store_release(&self.line.lock, 0)
        open_channels.discard(self)
        if self.private is not None:
            del channels[self.line.comm]
            forget_latest_channel()
            forget_requests(self.line.comm)


cdef struct Claim:
    Tray *senders
    int slot
    uint64_t word


cdef void run_copies(Line *line, Driver *driver, Claim *claims, StridedCopy *copies, int count,
                     bint in_background) noexcept nogil:
    """Copy the claimed offers that have not been rescued. The program may keep the GIL for ever from here."""
    cdef int index, claimed = 0, status
    cdef Claim *claim
    for index in range(count):
        claim = claims + index
        if compare_and_swap(&claim.senders.offers[claim.slot].word, claim.word, offer_word(claim.word >> 3, COPYING)):
            claims[claimed], copies[claimed] = claims[index], copies[index]
            claimed += 1
    if not claimed:
        return
    if not in_background:
        be_present(line, NEVER)
    status = launch_copies(driver, driver.down, copies, claimed)
    # While the kernel starts.
    for index in range(claimed):
        fetch_and(&claims[index].senders.matched, ~bit(claims[index].slot))
    status = driver.synchronize_stream(driver.down) or status
    for index in range(claimed):
        claim = claims + index
        store_release(&claim.senders.offers[claim.slot].word, offer_word(claim.word >> 3, RESCUED if status else COPIED))
    if not in_background:
        be_present(line, now_ns() + PRESENCE)
    line.lingering_since = 0


cdef inline bint holds(Place *place, Block extent) noexcept nogil:
    return place.identity and place.base <= extent.offset and extent.offset + extent.length <= place.base + place.size


cdef inline bint is_in_mpi(Transfer *transfer) noexcept nogil:
    return transfer.stage == POSTED_TO_MPI or transfer.stage >= IN_MPI


cdef int tidy_channels() except -1:
    """Now and then, announce this rank's freed arrays and close the mappings of the others'."""
    global next_tidy
    cdef Channel channel
    cdef int64_t now = now_ns()
    if now < next_tidy or names_are_gone:
        return 0
    next_tidy = now + TIDY_INTERVAL + len(open_channels) * (TIDY_INTERVAL // 100)
    for channel in list(open_channels):
        if channel.line.base:
            channel.policy.tidy()
        if channel.line.base:
            channel.mappings.look_for_frees()
    return 0
