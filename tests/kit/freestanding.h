/* In place of a C library: all that an exported object may ask of one, and what firmware.c needs. */

#define PROT_NONE 0

int main(void);

void *memmove(void *target, const void *source, size_t count) {
    volatile char *to = target; /* or the compiler would make the loop a call to this function */
    const char *from = source;
    if (to < from) {
        while (count--) *to++ = *from++;
    } else {
        while (count--) to[count] = from[count];
    }
    return target;
}

void *memcpy(void *target, const void *source, size_t count) {
    return memmove(target, source, count);
}

void *memset(void *target, int byte, size_t count) {
    while (count--) ((volatile char *)target)[count] = byte;
    return target;
}

#if defined __wasm__

__attribute__((import_name("read"))) long read(int file, void *start, size_t count);
__attribute__((import_name("write"))) long write(int file, const void *start, size_t count);
#define mprotect(start, count, protection) 0

__attribute__((export_name("start"))) int start(void) { return main(); }

#elif defined __riscv /* qemu's user mode serves Linux's system calls on any core. */

enum { READ = 63, WRITE = 64, EXIT = 93, MPROTECT = 226 };

static long system_call(long number, long a, long b, long c) {
    register long which __asm__("a7") = number, first __asm__("a0") = a;
    register long second __asm__("a1") = b, third __asm__("a2") = c;
    __asm__ volatile("ecall" : "+r"(first) : "r"(which), "r"(second), "r"(third) : "memory");
    return first;
}

#define read(file, start, count) system_call(READ, file, (long)(start), count)
#define write(file, start, count) system_call(WRITE, file, (long)(start), count)
#define mprotect(start, count, protection) system_call(MPROTECT, (long)(start), count, protection)

void _start(void) { system_call(EXIT, main(), 0, 0); }

#else /* A Cortex-M board, which reaches the files "inputs" and "reports" by semihosting. */

enum { OPEN = 1, WRITE = 5, READ = 6, EXIT = 0x20 };
enum { FOR_READING = 1, FOR_WRITING = 5, APPLICATION_EXIT = 0x20026, FAULTED = 4 };

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define CPACR REGISTER(0xE000ED88)
#define MPU_TYPE REGISTER(0xE000ED90)
#define MPU_CTRL REGISTER(0xE000ED94)
#define MPU_RNR REGISTER(0xE000ED98)
#define MPU_RBAR REGISTER(0xE000ED9C)
#define MPU_RASR_OR_RLAR REGISTER(0xE000EDA0)

static long files[2];
static uint64_t stack[8192];

static long host(long operation, long a, long b, long c) {
    long arguments[] = {a, b, c};
    register long result __asm__("r0") = operation, *block __asm__("r1") = arguments;
    __asm__ volatile("bkpt 0xab" : "+r"(result) : "r"(block) : "memory");
    return result;
}

#define read(file, start, count) ((count) - host(READ, files[file], (long)(start), count))
#define write(file, start, count) ((count) - host(WRITE, files[file], (long)(start), count))

/* `count` is a power of two that divides `start`. */
static int mprotect(void *start, size_t count, int protection) {
    static int regions;
    if (!MPU_TYPE) return 0; /* qemu's Cortex-M0 has none. */
    for (int twice = 0; twice < 2; twice++) { /* On Armv8-M, regions that overlap give no access. */
        MPU_RNR = regions++;
        MPU_RBAR = (uint32_t)start;
        MPU_RASR_OR_RLAR = 1 | (__ARM_ARCH < 8 ? 2u * (__builtin_ctz(count) - 1)
                                               : (uint32_t)start + count - 32);
    }
    MPU_CTRL = 5; /* on, with the default map everywhere else */
    return protection;
}

void _start(void) {
#if defined __ARM_FP || defined __ARM_FEATURE_MVE /* Otherwise their instructions fault. */
    CPACR = 0xF << 20;
    __asm__ volatile("isb" : : : "memory");
#endif
    files[0] = host(OPEN, (long)"inputs", FOR_READING, sizeof "inputs" - 1);
    files[1] = host(OPEN, (long)"reports", FOR_WRITING, sizeof "reports" - 1);
    host(EXIT, APPLICATION_EXIT, main(), 0);
}

static void hard_fault(void) { host(EXIT, APPLICATION_EXIT, FAULTED, 0); }

__attribute__((section(".vectors"), used)) static const void *const vectors[] = {
    stack + sizeof stack / sizeof *stack, _start, hard_fault, hard_fault};

#endif
