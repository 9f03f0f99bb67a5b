/* Runs the exported model `net` on the inputs that stdin holds, and reports each run on stdout.

   firmware.py defines EACH_INPUT, EACH_OUTPUT and EACH_LIVE_OUTPUT, which apply a macro to the
   tensors' numbers. A report is the status, the peak of the stack, the live outputs' shapes and the
   outputs. */

#include <stddef.h>

#include "net.h"

#define PAGE 65536 /* the largest that a host may have */
#define ROOM ((NET_ARENA_BYTES + PAGE) / PAGE * PAGE)
#define GARBAGE 0xFFFFFFFF /* As a float it is a NaN, which spoils whatever it reaches. */
#define PAINT 0x5EEDC0DE
#define PAINTED_WORDS (NET_STACK_BYTES / 4 + 4096)
#define WROTE_OUTSIDE 3 /* an exit status */

#if __STDC_HOSTED__
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#else
#include "freestanding.h"
#endif

static struct {
    char guard[PAGE];
    uint32_t room[ROOM / 4];
    char other_guard[PAGE];
} memory __attribute__((aligned(PAGE)));

static int receive(void *start, long count) {
    for (long done = 0, some; done < count; done += some) {
        if ((some = read(0, (char *)start + done, count - done)) <= 0) return 0;
    }
    return 1;
}

static void send(const void *start, long count) {
    for (long done = 0; done < count;) done += write(1, (const char *)start + done, count - done);
}

/* Whether the room still has garbage all around the arena. It fills that part in any case. */
static int surround(const uint32_t *arena) {
    int was_garbage = 1;
    for (uint32_t *word = memory.room; word < memory.room + ROOM / 4; word++) {
        if (word < arena || word >= arena + NET_ARENA_BYTES / 4) {
            was_garbage &= *word == GARBAGE;
            *word = GARBAGE;
        }
    }
    return was_garbage;
}

/* Gives the call's status, and how far below its caller's stack it wrote. */
__attribute__((noinline)) static void measure(void *arena, int is_init, int32_t report[2]) {
    volatile uint32_t *top;
#if defined __wasm__
    top = __builtin_frame_address(0);
#elif defined __x86_64__
    __asm__ volatile("mov %%rsp, %0" : "=r"(top) : : "memory");
#elif defined __riscv
    __asm__ volatile("mv %0, sp" : "=r"(top) : : "memory");
#else
    __asm__ volatile("mov %0, sp" : "=r"(top) : : "memory");
#endif
    volatile uint32_t *word = top;
    while (word > top - PAINTED_WORDS) *--word = PAINT;
    report[0] = is_init ? (net_init(arena), 0) : net_run(arena);
    while (word < top && *word == PAINT) word++;
    if (4 * (top - word) > report[1]) report[1] = 4 * (top - word);
}

#define RECEIVE(n) receive(net_input_##n(arena), NET_INPUT_##n##_BYTES);
#define SEND(n) send(net_output_##n(arena), NET_OUTPUT_##n##_BYTES);
#define SEND_SHAPE(n)                         \
    {                                         \
        int32_t shape[NET_OUTPUT_##n##_RANK]; \
        net_output_##n##_shape(arena, shape); \
        send(shape, sizeof shape);            \
    }

int main(void) {
    uint32_t *const at_end = memory.room + (ROOM - NET_ARENA_BYTES) / 4, *arena = at_end;
    int32_t report[2] = {0, 0};
    if (mprotect(memory.guard, PAGE, PROT_NONE) || mprotect(memory.other_guard, PAGE, PROT_NONE)) {
        return 1;
    }
    for (size_t at = 0; at < ROOM / 4; at++) memory.room[at] = GARBAGE;
    measure(arena, 1, report);
    for (char resets; receive(&resets, 1);) {
        if (resets) measure(arena, 1, report);
        EACH_INPUT(RECEIVE)
        measure(arena, 0, report);
        send(report, sizeof report);
        EACH_LIVE_OUTPUT(SEND_SHAPE)
        EACH_OUTPUT(SEND)
        if (!surround(arena)) return WROTE_OUTSIDE;
        /* The next run has the other end of its arena against a guard. */
        arena = memmove(arena == at_end ? memory.room : at_end, arena, NET_ARENA_BYTES);
        surround(arena);
    }
    return 0;
}
