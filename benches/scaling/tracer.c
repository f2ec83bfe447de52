// A Valgrind tool that follows cache lines among shards which take turns on one thread.
//
// Each shard has a cache without bounds. A line *moves* when a shard writes it while another has it,
// or reads it after another has written it. tracer.rs compiles this file and makes the requests.

#include "pub_tool_basics.h"
#include "pub_tool_clreq.h"
#include "pub_tool_debuginfo.h"
#include "pub_tool_execontext.h"
#include "pub_tool_libcassert.h"
#include "pub_tool_libcbase.h"
#include "pub_tool_libcprint.h"
#include "pub_tool_machine.h"
#include "pub_tool_mallocfree.h"
#include "pub_tool_threadstate.h"
#include "pub_tool_tooliface.h"
#include "pub_tool_transtab.h"

// The declarations in this block match those in tracer.rs.
enum { START = VG_USERREQ_TOOL_BASE('S', 'C'), ADD_LATCH, RESET, SWITCH, ENTER_HEAP, LEAVE_HEAP, READ, EXPLAIN };
enum { OUTSIDE, DRIVER, TURN };
enum { SHARDS_MAX = 192 };
typedef struct { ULong scattered, adjacent; } Moves;
typedef struct { ULong turns, instructions; Moves moves; } Stays;
typedef struct { ULong writes, reloads; } Transfers;
typedef struct {
    Transfers all, busiest_line;
    Moves moves;
    ULong atomics, global_atomics, longest_stay, calls_in_stays;
    Stays partitions[SHARDS_MAX];
} Counts;

enum { LOAD, STORE, ATOMIC, IN_LIBC = 4 };
enum { NONE = 0, SEVERAL = 255, WORDS = SHARDS_MAX / 64, BUCKETS = 1 << 20, SAMPLES_MAX = 4096, SITES_MAX = 1024, SHOWN = 6 };

typedef struct {
    ULong sharers[WORDS], writers[WORDS];
    UInt writes, reloads, atomics;
    UInt reloaded_in;  // An epoch.
    UInt code;         // Of the last write that moved it.
    // Partitions are numbered from 1 here: the one whose latch this is, and the one in whose stays it is written.
    UChar latch, home;
    Int at_home;  // Above zero if over a quarter of its writes are in stays.
    Bool is_known, is_written;
} Line;
typedef struct Page { struct Page *next; Addr number; Line lines[64]; } Page;

static Page *buckets[BUCKETS];
static Counts counts;
static Bool is_on, explains, is_in_heap;
static UInt ratio;  // A write keeps a line busy as long as this many reloads do.
static UInt phase, shard, shards, held;
static UInt epoch = 1;  // Changes with the shard, and at each end of a stay.
static ULong sets, turn, last_turns[SHARDS_MAX], instructions, stay_start;
static Addr latches[SHARDS_MAX], stack_top, stack_bytes, recent[4];
// Where the current stay and the longest one were, every 512 instructions.
static struct { UInt count; ExeContext *at[SAMPLES_MAX]; } samples, longest;
// The partition to explain, if any, and the code that moves lines in its stays.
static UInt watched;
static struct { ExeContext *code; UInt scattered, adjacent; } sites[SITES_MAX];

static Page *page_of(Addr line, Bool creates) {
    Page **bucket = &buckets[line / 64 % BUCKETS], *page = *bucket;
    while (page && page->number != line / 64) page = page->next;
    if (page || !creates) return page;
    page = VG_(calloc)("page", 1, sizeof *page);
    page->next = *bucket, page->number = line / 64;
    return *bucket = page;
}

#define FOR_EACH_LINE(line)                                        \
    for (UInt bucket = 0; bucket < BUCKETS; bucket++)              \
        for (Page *page = buckets[bucket]; page; page = page->next) \
            for (Line *line = page->lines; line < page->lines + 64; line++)

static ExeContext *here(void) { return VG_(record_ExeContext)(VG_(get_running_tid)(), 0); }

// A line beside one that has just moved is part of a copy, and the processor overlaps those.
static void count_move(Addr number) {
    static UInt oldest;
    UInt near = 0;
    while (near < 4 && number - recent[near] + 2 > 4) near++;
    recent[near < 4 ? near : oldest++ % 4] = number;
    ++*(near < 4 ? &counts.moves.adjacent : &counts.moves.scattered);
    if (held == NONE) return;
    Moves *inside = &counts.partitions[held - 1].moves;
    ++*(near < 4 ? &inside->adjacent : &inside->scattered);
    if (held != watched) return;
    ExeContext *code = here();
    UInt at = 0;
    while (at < SITES_MAX - 1 && sites[at].code && !VG_(eq_ExeContext)(Vg_LowRes, sites[at].code, code)) at++;
    sites[at].code = code;
    ++*(near < 4 ? &sites[at].adjacent : &sites[at].scattered);
}

static void follow_latch(UInt partition) {
    Bool is_held = *(UInt *)latches[partition - 1] & 1;
    Stays *stays = &counts.partitions[partition - 1];
    if (is_held && held == NONE) {
        stays->turns += last_turns[partition - 1] != turn;
        last_turns[partition - 1] = turn;
        held = partition, stay_start = instructions, samples.count = 0, epoch++;
    } else if (!is_held && held == partition) {
        ULong length = instructions - stay_start;
        stays->instructions += length;
        if (length > counts.longest_stay) counts.longest_stay = length, longest = samples;
        held = NONE, epoch++;
    }
}

static void touch(Addr number, UWord kind) {
    // What no turn has touched belongs to the simulated sockets.
    Page *page = page_of(number, phase == TURN);
    Line *line = page ? &page->lines[number % 64] : NULL;
    if (!line || !(line->is_known |= phase == TURN)) return;
    ULong bit = 1ULL << shard % 64, others = 0;
    if (kind == LOAD) {
        if (line->is_written && !(line->sharers[shard / 64] & bit)) {
            line->reloads++, counts.all.reloads++, line->reloaded_in = epoch;
            count_move(number);
        }
        line->sharers[shard / 64] |= bit;
        return;
    }
    line->sharers[shard / 64] &= ~bit;
    for (UInt word = 0; word < WORDS; word++) others |= line->sharers[word], line->sharers[word] = 0;
    line->sharers[shard / 64] = bit, line->writers[shard / 64] |= bit, line->is_written = True;
    if (others) {
        // A line that is read and then changed moves once.
        if (line->reloaded_in == epoch) line->reloads--, counts.all.reloads--;
        else count_move(number);
        line->writes++, counts.all.writes++;
        if (explains && line->writes % 16 == 1) line->code = VG_(get_ECU_from_ExeContext)(here());
    }
    if (kind == ATOMIC) line->atomics++, counts.atomics++;
    if (held != NONE) line->home = line->home == NONE || line->home == held ? held : SEVERAL;
    line->at_home += held != NONE ? 3 : -1;
    if (line->latch != NONE) follow_latch(line->latch);
}

static void on_access(Addr address, UWord bytes, UWord kind) {
    if (phase == OUTSIDE || is_in_heap) return;
    if (explains && held != NONE && samples.count < SAMPLES_MAX && instructions - stay_start > samples.count * 512)
        samples.at[samples.count++] = here();
    // A driver's copies stand for the kernel's.
    if (stack_top - address < stack_bytes || (phase == DRIVER && kind & IN_LIBC)) return;
    for (Addr number = address / 64; number <= (address + bytes - 1) / 64; number++) touch(number, kind & ~IN_LIBC);
}

// A shard's own line, to which others give memory back, has many writers too. But it moves only for that
// shard's sets, so at most twice for each of them.
static Bool is_global(const Line *line) {
    UInt writers = 0;
    for (UInt word = 0; word < WORDS; word++) writers += __builtin_popcountll(line->writers[word]);
    if (2 * writers <= shards || (ULong)line->writes * shards <= 2 * sets) return False;
    return line->latch == NONE && (line->home == SEVERAL || line->at_home <= 0);
}

static void sum_up(void) {
    Transfers *busiest = &counts.busiest_line;
    FOR_EACH_LINE(line) {
        ULong writes = line->writes;
        if (line->atomics && is_global(line)) {
            counts.global_atomics += line->atomics;
            // Turns do not overlap here. On real cores another shard would take the line between two of these.
            if (line->atomics > writes) counts.moves.scattered += line->atomics - writes, writes = line->atomics;
        }
        if (line->latch == NONE && writes * ratio + line->reloads > busiest->writes * ratio + busiest->reloads)
            *busiest = (Transfers){writes, line->reloads};
    }
}

// Prints the functions at an address, inlined ones too, apart from the libraries' and without their paths.
static void print_frame(UInt depth, DiEpoch at, Addr code, void *printed) {
    InlIPCursor *inlined = VG_(new_IIPC)(at, code);
    do {
        const HChar *name = VG_(strchr)(VG_(describe_IP)(at, code, inlined), ' ') + 1, *next;
        const HChar *place = VG_(strstr)(name, " (") ?: "", *file = VG_(strstr)(place, "/src/");
        if (VG_(strstr)(place, "/library/") || VG_(strstr)(place, "/registry/") || *(UInt *)printed == SHOWN) continue;
        for (const HChar *last = name; (next = VG_(strstr)(last, "::")) && next < place; last = next + 2) name = last;
        VG_(printf)("%s", (*(UInt *)printed)++ ? " < " : " ");
        while (*name && name != place) VG_(printf)("%c", *name++);
        if (file) VG_(printf)(" (%s", file + 5);
    } while (VG_(next_IIPC)(inlined));
    VG_(delete_IIPC)(inlined);
}

static void print_code(ExeContext *code) {
    UInt printed = 0;
    if (code) VG_(apply_ExeContext)(print_frame, &printed, code);
    VG_(printf)("\n");
}

static void explain_lines(const HChar *title, Bool wants_global) {
    Line *top[SHOWN + 1] = {0};
    FOR_EACH_LINE(line) {
        if (!line->writes || line->latch != NONE || is_global(line) != wants_global) continue;
        UInt at = SHOWN;
        for (; at > 0 && (!top[at - 1] || top[at - 1]->writes + top[at - 1]->reloads < line->writes + line->reloads); at--)
            top[at] = top[at - 1];
        top[at] = line;
    }
    VG_(printf)("%s\n", title);
    for (UInt at = 0; at < SHOWN && top[at]; at++) {
        VG_(printf)("- %u writes, %u reloads, %u atomic:", top[at]->writes, top[at]->reloads, top[at]->atomics);
        print_code(VG_(get_ExeContext_from_ECU)(top[at]->code));
    }
}

static void explain(Bool wants_lines) {
    if (wants_lines) {
        explain_lines("The busiest global lines, each with one of its writers:", True);
        explain_lines("The busiest other lines, apart from the latches:", False);
        Moves all = counts.partitions[watched - 1].moves;
        VG_(printf)("The code that moves most lines in the busiest partition's stays:\n");
        for (UInt at = 0; at < SITES_MAX && sites[at].code; at++) {
            if (40 * (10 * sites[at].scattered + sites[at].adjacent) < 10 * all.scattered + all.adjacent) continue;
            VG_(printf)("- %u scattered, %u adjacent:", sites[at].scattered, sites[at].adjacent);
            print_code(sites[at].code);
        }
    }
    VG_(printf)("The longest stay, of %llu instructions, at even steps:\n", counts.longest_stay);
    for (UInt at = 1; at < longest.count; at += 1 + longest.count / SHOWN) VG_(printf)("-"), print_code(longest.at[at]);
}

static Bool on_request(ThreadId thread, UWord *words, UWord *result) {
    UWord first = words[1], second = words[2];
    Page *page;
    switch (words[0]) {
    case START:
        is_on = True, explains = first, watched = explains ? second + 1 : NONE;
        stack_top = VG_(thread_get_stack_max)(thread), stack_bytes = VG_(thread_get_stack_size)(thread);
        VG_(discard_translations_safely)(0x1000, ~(SizeT)0xfff, "tracer");
        break;
    case ADD_LATCH:
        tl_assert(shards < SHARDS_MAX);
        latches[shards++] = first;
        page_of(first / 64, True)->lines[first / 64 % 64].latch = shards;
        break;
    case RESET:
        ratio = first;
        VG_(memset)(&counts, 0, sizeof counts);
        VG_(memset)(sites, 0, sizeof sites);
        FOR_EACH_LINE(line) line->writes = line->reloads = line->atomics = 0;
        break;
    case SWITCH:
        tl_assert(held == NONE);
        turn += phase == OUTSIDE, phase = first, shard = second, epoch++;
        VG_(memset)(recent, 0, sizeof recent);
        break;
    // Threads have heaps of their own. So the allocator's accesses do not count, except that freeing
    // a block writes to it, and a new block is in nobody's cache.
    case ENTER_HEAP:
        if (first) on_access(first, 1, STORE);
        is_in_heap = True;
        break;
    case LEAVE_HEAP:
        is_in_heap = False;
        for (Addr number = first / 64; first && number <= (first + second - 1) / 64; number++)
            if ((page = page_of(number, False))) page->lines[number % 64] = (Line){0};
        break;
    case READ:
        sets = second;
        sum_up();
        *(Counts *)first = counts;
        break;
    case EXPLAIN:
        explain(first);
        break;
    default:
        return False;
    }
    *result = sizeof counts;
    return True;
}

static void add_instructions(IRSB *out, ULong *pending) {
    if (*pending == 0) return;
    IRTemp old = newIRTemp(out->tyenv, Ity_I64), sum = newIRTemp(out->tyenv, Ity_I64);
    IRExpr *total = mkIRExpr_HWord((HWord)&instructions);
    addStmtToIRSB(out, IRStmt_WrTmp(old, IRExpr_Load(Iend_LE, Ity_I64, total)));
    addStmtToIRSB(out, IRStmt_WrTmp(sum, IRExpr_Binop(Iop_Add64, IRExpr_RdTmp(old), mkIRExpr_HWord(*pending))));
    addStmtToIRSB(out, IRStmt_Store(Iend_LE, total, IRExpr_RdTmp(sum)));
    *pending = 0;
}

static void add_access(IRSB *out, IRExpr *address, IRType type, UWord kind) {
    IRExpr **arguments = mkIRExprVec_3(address, mkIRExpr_HWord(sizeofIRType(type)), mkIRExpr_HWord(kind));
    addStmtToIRSB(out, IRStmt_Dirty(unsafeIRDirty_0_N(0, "on_access", VG_(fnptr_to_fnentry)(on_access), arguments)));
}

static IRSB *instrument(VgCallbackClosure *closure, IRSB *in, const VexGuestLayout *layout,
                        const VexGuestExtents *extents, const VexArchInfo *host, IRType guest_word, IRType host_word) {
    if (!is_on) return in;
    IRSB *out = deepCopyIRSBExceptStmts(in);
    ULong pending = 0;
    UWord place = 0;
    const HChar *object;
    for (Int at = 0; at < in->stmts_used; at++) {
        IRStmt *it = in->stmts[at];
        if (it->tag == Ist_Exit || it->tag == Ist_CAS) add_instructions(out, &pending);
        addStmtToIRSB(out, it);
        if (it->tag == Ist_IMark) {
            Bool is_named = VG_(get_objname)(VG_(current_DiEpoch)(), it->Ist.IMark.addr, &object);
            pending++, place = is_named && VG_(strstr)(object, "/libc.so") ? IN_LIBC : 0;
        } else if (it->tag == Ist_WrTmp && it->Ist.WrTmp.data->tag == Iex_Load) {
            add_access(out, it->Ist.WrTmp.data->Iex.Load.addr, it->Ist.WrTmp.data->Iex.Load.ty, LOAD | place);
        } else if (it->tag == Ist_Store) {
            add_access(out, it->Ist.Store.addr, typeOfIRExpr(in->tyenv, it->Ist.Store.data), STORE | place);
        } else if (it->tag == Ist_CAS) {
            add_access(out, it->Ist.CAS.details->addr, Ity_I8, ATOMIC | place);
        }
    }
    add_instructions(out, &pending);
    return out;
}

static void before_call(ThreadId thread, UInt number, UWord *arguments, UInt count) {
    counts.calls_in_stays += held != NONE && !is_in_heap;
}
static void after_call(ThreadId thread, UInt number, UWord *arguments, UInt count, SysRes result) {}
static void after_options(void) {}
static void finish(Int status) {}

static void set_up(void) {
    VG_(details_name)("tracer");
    VG_(details_description)("cache lines that move between simulated shards");
    VG_(details_copyright_author)("");
    VG_(details_bug_reports_to)("shardcached");
    VG_(basic_tool_funcs)(after_options, instrument, finish);
    VG_(needs_client_requests)(on_request);
    VG_(needs_syscall_wrapper)(before_call, after_call);
}

VG_DETERMINE_INTERFACE_VERSION(set_up)
