"""Steps that start, finish and free requests."""

_ALONE = ["Wait", "Wait", "Test"]
_IN_LISTS = ["Waitall", "Waitall", "Waitany", "Waitsome", "Testall", "Testany", "Testsome"]


def finish(b, rank, requests):
    """One rank finishes these of its requests, in an order and a way of its own."""
    requests = b.shuffled(requests)
    b.pending[rank] = [each for each in b.pending[rank] if each not in requests]
    objects = [each for each in requests if each.lowercase]
    buffers = [each for each in requests if not each.lowercase]
    for write, share in b.shuffled([(_finish_objects, objects), (_finish_buffers, buffers)]):
        if share:
            write(b, rank, share)
        for each in share:
            b.record(rank, [f"bool({each.name})", *each.seen], each.dropped)


def _finish_buffers(b, rank, requests):
    if b.chance(0.5):
        names = ", ".join(each.name for each in requests)
        restartable = any(each.collective and each.name not in each.dropped for each in requests)
        methods = [name for name in _IN_LISTS if name != "Testall" or not restartable or b.on("testall_persistent")]
        b.write(rank, f"statuses = finish({b.pick(*methods)!r}, [{names}])")
        b.record(rank, [f"statuses[{index}]" for index, each in enumerate(requests) if each.has_status])
        return
    for each in requests:
        method = b.pick(*_ALONE)
        status = "status := MPI.Status()" if each.has_status else "None"
        through_class = b.chance(0.25, "class_waits")
        call = f"MPI.Request.{method}({each.name}, {status})" if through_class else f"{each.name}.{method}({status})"
        b.write(rank, call if method == "Wait" else f"while not {call}: idle()")
        b.record(rank, ["status"] * each.has_status)


def _finish_objects(b, rank, requests):
    if b.chance(0.3):
        b.write(rank, f"see(MPI.Request.waitall([{', '.join(each.name for each in requests)}]))")
        return
    for each in requests:
        polled = [f"while not (tested := {each.name}.test())[0]: idle()", "see(tested)"]
        b.write(rank, *b.pick([f"see({each.name}.wait())"], polled))


def wait(b):
    """Some ranks finish some requests. The others go on to later calls with theirs pending."""
    for rank in b.some(b.ranks):
        if b.pending[rank]:
            finish(b, rank, b.some(b.pending[rank]))


def settle(b, test=lambda pending: True):
    """All ranks finish all the requests that pass the test."""
    b.end_step()
    for rank in b.ranks:
        finish(b, rank, filter(test, b.pending[rank]))
    b.end_step()


def start(b, chosen=None):
    """Start persistent requests on new values."""
    if not b.persistent:
        return
    chosen = chosen or b.some(b.persistent)[:3]
    settle(b, lambda pending: any(pending.name == each.name for each in chosen))
    for rank in b.ranks:
        mine = [each for each in chosen if rank in each.runs]
        for each in mine:
            b.write(rank, *(f"refill({name}, {b.number()}, {each.op!r})" for name in each.arrays[rank]))
            b.pending[rank].append(each.runs[rank])
        in_order = not b.on("start_order") and sum(each.collective for each in mine) > 1
        names = [each.name for each in (mine if in_order else b.shuffled(mine))]
        # Startall may start its requests in any order.
        if names and not in_order and b.chance(0.4):
            b.write(rank, f"MPI.Prequest.Startall([{', '.join(names)}])")
            continue
        for name in names:
            b.write(rank, f"MPI.Prequest.Start({name})" if b.chance(0.2, "class_starts") else f"{name}.Start()")


def free(b, chosen=None):
    """Free persistent requests."""
    for each in b.persistent[:1] if chosen is None else list(chosen):
        settle(b, lambda pending, name=each.name: pending.name == name)
        b.persistent.remove(each)
        for rank in each.runs:
            name = each.name
            b.write(rank, f"MPI.Request.Free({name})" if b.chance(0.2, "class_starts") else f"{name}.Free()")
            b.record(rank, [f"bool({name})"], [name, *each.arrays[rank]])


def pause(b):
    """One rank falls behind, so that the others' requests are still pending at their next calls."""
    b.write(b.pick(*b.ranks), f"sleep({b.pick(0.002, 0.01, 0.03)})")
