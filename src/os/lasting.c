/* Pieces are cut from a mapping in turn, and never reused. Their pages go back to the system when
 * they are freed, and the mapping with the last of them. */
#include "os/lasting.h"

#include "base/numbers.h"
#include "os/process.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { LINE = 64, HUGE_PAGE = 2 << 20, SMALLEST_PIECE = 8 << 10, USUAL_MAPPING = 32 << 20 };

typedef struct mapping {
    char *start;
    size_t bytes, used, pieces;
} mapping;

/* It lies in the line before a piece. Small ones come from the heap, and have no mapping. */
typedef struct piece_head {
    mapping *owner;
    size_t bytes;
} piece_head;

static mapping *current;

static mapping *map_for(size_t piece)
{
    mapping *m = malloc(sizeof *m);
    size_t bytes = HUGE_PAGE + (size_t)round_up(max64((int64_t)piece, USUAL_MAPPING), HUGE_PAGE);
    void *start = m ? mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                    : MAP_FAILED;
    if (start == MAP_FAILED) {
        free(m);
        return NULL;
    }
    /* The advice may be refused. */
    madvise(start, bytes, MADV_HUGEPAGE);
    *m = (mapping){start, bytes, -(uintptr_t)start % HUGE_PAGE};
    return m;
}

static piece_head *cut_piece(size_t bytes)
{
    process_lock();
    mapping *m = current && bytes <= current->bytes - current->used ? current : map_for(bytes);
    char *start = m ? m->start + m->used : NULL;
    if (m) {
        m->used += bytes;
        m->pieces++;
        current = m;
    }
    process_unlock();
    if (start)
        *(piece_head *)start = (piece_head){m, bytes};
    return (piece_head *)start;
}

void *lasting_allocate(size_t bytes)
{
    if (bytes > INT64_MAX / 2)
        return NULL;
    bytes = LINE + (size_t)round_up((int64_t)bytes, LINE);
    void *head = bytes >= SMALLEST_PIECE ? cut_piece(bytes) : NULL;
    if (bytes < SMALLEST_PIECE && posix_memalign(&head, LINE, bytes) == 0)
        memset(head, 0, bytes);
    return head ? (char *)head + LINE : NULL;
}

void lasting_free(void *memory)
{
    if (!memory)
        return;
    char *start = (char *)memory - LINE;
    piece_head head = *(piece_head *)start;
    if (!head.owner) {
        free(start);
        return;
    }
    size_t page = (size_t)sysconf(_SC_PAGESIZE), skipped = -(uintptr_t)start % page;
    if (head.bytes >= skipped + page)
        madvise(start + skipped, (head.bytes - skipped) / page * page, MADV_DONTNEED);
    process_lock();
    bool is_last = --head.owner->pieces == 0;
    if (is_last && current == head.owner)
        current = NULL;
    process_unlock();
    if (is_last) {
        munmap(head.owner->start, head.owner->bytes);
        free(head.owner);
    }
}
