/* The slot protocol of mpicache/_core, for the Spin model checker. tests/unit/test_slot_model.py runs it.

   Two ranks make CALLS calls through a ring of SLOTS slots, so the numbers wrap around. Each rank has the program's
   thread and a progress thread, which compete for its turn. Every access to shared memory is a step of its own, so a
   rank that is killed, or gives up after a timeout, can stop between any two: also in the middle of writing a record.
   Spin's memory is sequentially consistent. The code gets that order from its acquire and release accesses.

   Macros choose the variant, or break one rule, to show that the checks can fail. */

#define RANKS 2
#define SLOTS 2
#ifndef CALLS
#define CALLS 3
#endif

#define FREE 0
#define CLAIMED 1
#define DONE 2
#define AT(rank, call) ((rank) * SLOTS + (call) % SLOTS)
#define WORD(call, state) (((call) + 1) * 4 + (state))
#define VALUE(rank, call) (10 * (rank) + (call) + 1)

/* Shared memory. */
byte number[RANKS * SLOTS], payload[RANKS * SLOTS], share[RANKS * SLOTS];
byte released[RANKS];

/* Each rank's own. */
byte posted[RANKS];
bit turn[RANKS], stopped[RANKS];

/* For the checks alone: how often each share has been run. */
byte runs[RANKS * CALLS];

#if defined(ONE_WAY)
/* A small Bcast from rank 0: it needs no record, and there are no shares. */
#define NEEDS(rank, other) ((rank) == 1 && (other) == 0)
#define HAS_SHARES 0
#else
#define NEEDS(rank, other) 1
#define HAS_SHARES 1
#endif

#define ARRIVED(rank, other, call) (!NEEDS(rank, other) || number[AT(other, call)] == (call) + 1)
#define IS_FREE(owner, call) (share[AT(owner, call)] < WORD(call, CLAIMED))
#define IS_DONE(owner, call) (!HAS_SHARES || share[AT(owner, call)] == WORD(call, DONE))
#define PENDING(rank) (released[rank] < posted[rank])
#define ALL_ARRIVED(rank) (ARRIVED(rank, 0, released[rank]) && ARRIVED(rank, 1, released[rank]))
#define ALL_DONE(rank) (IS_DONE(0, released[rank]) && IS_DONE(1, released[rank]))
#define CAN_MOVE(rank) (PENDING(rank) && ALL_ARRIVED(rank) && \
    (ALL_DONE(rank) || IS_FREE(0, released[rank]) || IS_FREE(1, released[rank])))

#if defined(NO_FLOW_CONTROL)
#define HAS_ROOM(rank) 1
#else
#define HAS_ROOM(rank) (posted[rank] - released[0] < SLOTS && posted[rank] - released[1] < SLOTS)
#endif

inline post(rank) {
#if defined(NUMBER_FIRST)
    number[AT(rank, posted[rank])] = posted[rank] + 1;
    payload[AT(rank, posted[rank])] = VALUE(rank, posted[rank]);
#else
    payload[AT(rank, posted[rank])] = 0;  /* Half written. */
    payload[AT(rank, posted[rank])] = VALUE(rank, posted[rank]);
    number[AT(rank, posted[rank])] = posted[rank] + 1;
#endif
    posted[rank]++
}

inline read_records(rank, call) {
    assert(!NEEDS(rank, 0) || payload[AT(0, call)] == VALUE(0, call));
    assert(!NEEDS(rank, 1) || payload[AT(1, call)] == VALUE(1, call))
}

/* Any rank may run any share, by a compare-and-swap of its word. */
inline run_share(rank, owner, call) {
    seen = share[AT(owner, call)];
    if
    :: seen < WORD(call, CLAIMED) ->
        atomic {
#if defined(NO_COMPARE)
            won = 1;
#else
            won = share[AT(owner, call)] == seen;
#endif
            share[AT(owner, call)] = (won -> WORD(call, CLAIMED) : share[AT(owner, call)])
        }
        if
        :: won ->
            read_records(rank, call);
            /* It writes to every rank's buffers, so none may have returned. */
            atomic { runs[owner * CALLS + call]++; assert(released[0] <= call && released[1] <= call) }
            share[AT(owner, call)] = WORD(call, DONE)
        :: else
        fi
    :: else
    fi;
    seen = 0; won = 0
}

inline advance(rank) {
    read_records(rank, released[rank]);
    if
    :: HAS_SHARES && IS_FREE(0, released[rank]) -> run_share(rank, 0, released[rank])
    :: HAS_SHARES && IS_FREE(1, released[rank]) -> run_share(rank, 1, released[rank])
    :: ALL_DONE(rank) ->
        assert(!HAS_SHARES || (runs[released[rank]] == 1 && runs[CALLS + released[rank]] == 1));
        released[rank]++
    :: else
    fi;
    turn[rank] = 0
}

proctype program(byte rank) provided (!stopped[rank]) {
    byte seen; bit won;
    do
    :: posted[rank] < CALLS && HAS_ROOM(rank) -> post(rank)
#if defined(ONE_STARTS_ONLY)
    /* Rank 1 starts its calls, and then sits in C code with the GIL and has no thread. */
    :: rank == 1 && posted[rank] == CALLS -> break
    :: atomic { rank == 0 && !turn[rank] && CAN_MOVE(rank) -> turn[rank] = 1 } advance(rank)
#else
    :: atomic { !turn[rank] && CAN_MOVE(rank) -> turn[rank] = 1 } advance(rank)
#endif
    :: released[rank] == CALLS -> break
#if defined(STOPS)
    :: stopped[1 - rank] -> break  /* The launcher, the notice or a timeout ends the wait. */
#endif
    od
}

proctype progress(byte rank) provided (!stopped[rank]) {
    byte seen; bit won;
end:
    do
    :: atomic { !turn[rank] && CAN_MOVE(rank) -> turn[rank] = 1 } advance(rank)
    od
}

init {
    atomic {
        run program(0); run program(1); run progress(0);
#if !defined(ONE_STARTS_ONLY)
        run progress(1)
#endif
    }
#if defined(STOPS)
    if
    :: stopped[0] = 1
    :: stopped[1] = 1
    fi
#endif
}
