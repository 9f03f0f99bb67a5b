/* A qemu-user plugin that counts the guest's instructions between two marks, and samples them.
 *
 * A mark is any system call whose first argument is BEGIN or END. Each marked run writes one line
 * to the file that $SAMPLES names: windows of its machine code in hexadecimal, in the order of
 * execution, and then its count of instructions. The windows are spread evenly over the length of
 * the run before, so the guest marks the same work twice. It must run on one thread.
 */
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BEGIN = 0x71727401, END = 0x71727402, WINDOWS = 200, WINDOW_LENGTH = 1000 };
enum { LONGEST_INSTRUCTION = 8 }; /* Arm's have 4 bytes, but qemu reads ahead in Thumb code. */

/* The part of qemu-plugin.h that is needed, since Debian does not package that header. */
int qemu_plugin_version = 1;
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t plugin, void *callback);
void qemu_plugin_register_vcpu_syscall_cb(uint64_t plugin, void *callback);
void qemu_plugin_register_vcpu_tb_exec_cb(void *block, void *callback, int flags, void *context);
size_t qemu_plugin_tb_n_insns(void *block);
void *qemu_plugin_tb_get_insn(void *block, size_t number);
void *qemu_plugin_insn_data(void *instruction);
size_t qemu_plugin_insn_size(void *instruction);

typedef struct {
    size_t instructions, size;
    uint8_t code[];
} Block;

static FILE *samples;
static int is_marked;
static uint64_t executed, spacing, next_window, window_end;

static void on_execution(unsigned cpu, Block *block) {
    if (!is_marked) return;
    if (spacing && executed >= next_window && executed >= window_end) {
        fputc(' ', samples);
        next_window += spacing;
        window_end = executed + WINDOW_LENGTH;
    }
    if (executed < window_end)
        for (size_t at = 0; at < block->size; at++) fprintf(samples, "%02x", block->code[at]);
    executed += block->instructions;
}

static void on_translation(uint64_t plugin, void *translated) {
    size_t count = qemu_plugin_tb_n_insns(translated);
    Block *block = calloc(1, sizeof(Block) + count * LONGEST_INSTRUCTION);
    for (; block->instructions < count; block->instructions++) {
        void *instruction = qemu_plugin_tb_get_insn(translated, block->instructions);
        size_t size = qemu_plugin_insn_size(instruction);
        memcpy(block->code + block->size, qemu_plugin_insn_data(instruction), size);
        block->size += size;
    }
    qemu_plugin_register_vcpu_tb_exec_cb(translated, on_execution, 0, block);
}

static void on_system_call(uint64_t plugin, unsigned cpu, int64_t number, uint64_t argument) {
    if (argument == BEGIN) {
        spacing = (executed + WINDOWS - 1) / WINDOWS;
        executed = next_window = window_end = 0;
        is_marked = 1;
    } else if (argument == END) {
        fprintf(samples, " %llu\n", (unsigned long long)executed);
        fflush(samples);
        is_marked = 0;
    }
}

int qemu_plugin_install(uint64_t plugin) {
    samples = fopen(getenv("SAMPLES"), "w");
    qemu_plugin_register_vcpu_tb_trans_cb(plugin, on_translation);
    qemu_plugin_register_vcpu_syscall_cb(plugin, on_system_call);
    return samples == NULL;
}
