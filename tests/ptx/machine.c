// The threads of one program, which each run until they must meet the others.
// The translation defines REGISTERS and BLOCKS before this file, and run_thread after it.

#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

typedef uint64_t u64;
typedef uint32_t u32;
typedef uint16_t u16;
typedef uint8_t u8;
typedef int64_t s64;
typedef int32_t s32;
typedef int16_t s16;
typedef int8_t s8;

enum { WARP = 32, MAX_THREADS = 1024, MAX_TENSORS = 100, MAX_MEETINGS = 3000000, SECTOR = 32, SEEN = 1 << 16 };
enum Wait { RUNNING, DONE, BARRIER, SYNC, SHUFFLE, BALLOT, ADD, AND, OR, XOR, MIN_S32, MAX_S32, MIN_U32, MAX_U32 };

typedef struct {
  enum Wait waits_for;
  int resume;
  u32 offered, source, received;
  u64 r[REGISTERS];
} Thread;

// What Python reads and writes.
char error[300];
u64 tensors[MAX_TENSORS][2];
int tensor_count;
u64 visits[BLOCKS];
u64 sectors;

static Thread threads[MAX_THREADS];
static u8 shared[1 << 16];
static u32 offers[WARP];  // by each lane, at the last meeting
static u8 nowhere[64];
static u64 seen[SEEN][2];
static u64 programs_run;

#define FAIL(...) (error[0] || snprintf(error, sizeof error, __VA_ARGS__))

static float real(u32 word) {
  float value;
  memcpy(&value, &word, 4);
  return value;
}

static u32 bits(float value) {
  u32 word;
  memcpy(&word, &value, 4);
  return isnan(value) ? 0x7fffffff : word;
}

static float flushed(float a) { return fpclassify(a) == FP_SUBNORMAL ? copysignf(0, a) : a; }

// A quarter of the results are a rounding off. Those of powers of two are exact.
static float approximate(float result, float argument) {
  u32 mantissa = bits(argument) & 0x7fffff, hash = mantissa * 2654435761u >> 28;
  if (!mantissa || !isnormal(result)) return result;
  return real(bits(result) + (hash < 2) - (hash == 2 || hash == 3));
}

static float reciprocal(float a) { return flushed(approximate(1 / flushed(a), a)); }

static float quotient(float a, float b) {
  float scale = fabsf(b) > 0x1p126f ? 0.25f : fabsf(b) < 0x1p-126f ? 0x1p24f : 1;
  return a * scale * reciprocal(b * scale);
}

static float lesser(float a, float b) { return a == b ? real(bits(a) | bits(b)) : fminf(a, b); }

static float greater(float a, float b) { return a == b ? real(bits(a) & bits(b)) : fmaxf(a, b); }

static s64 saturated(float a, double low, double high) { return isnan(a) ? 0 : fmin(fmax(a, low), high); }

static u32 permuted(u32 low, u32 high, u32 selectors) {
  u64 bytes = (u64)high << 32 | low;
  u32 result = 0;
  for (int i = 0; i < 4; i++, selectors >>= 4) {
    s8 byte = bytes >> 8 * (selectors & 7);
    result |= (u32)(u8)(selectors & 8 ? byte >> 7 : byte) << 8 * i;
  }
  return result;
}

static u32 looked_up(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int i = 0; i < 8; i++)
    if (table >> i & 1) result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  return result;
}

static void count_sector(u64 sector) {
  u64* entry = seen[sector * 0x9e3779b97f4a7c15ull >> 48];
  sectors += entry[0] != sector || entry[1] != programs_run;
  entry[0] = sector, entry[1] = programs_run;
}

static void* global(u64 address, int size, int line) {
  if (address % size) return FAIL("a misaligned access of %d bytes in line %d of the PTX", size, line), nowhere;
  count_sector(address / SECTOR);
  for (int i = 0; i < tensor_count; i++)
    if (address >= tensors[i][0] && address + size <= tensors[i][1]) return (void*)address;
  return FAIL("an access of %d bytes out of bounds in line %d of the PTX", size, line), nowhere;
}

static u32 combined(enum Wait how, u32 a, u32 b) {
  switch (how) {
    case ADD: return a + b;
    case AND: return a & b;
    case XOR: return a ^ b;
    case MIN_S32: return (s32)a < (s32)b ? a : b;
    case MAX_S32: return (s32)a > (s32)b ? a : b;
    case MIN_U32: return a < b ? a : b;
    case MAX_U32: return a > b ? a : b;
    default: return a | b;
  }
}

static void meet(Thread* warp) {
  u32 all = warp->offered;
  for (int lane = 1; lane < WARP; lane++) {
    if (warp[lane].waits_for != warp->waits_for || warp[lane].resume != warp->resume) FAIL("a divergent collective");
    all = combined(warp->waits_for, all, warp[lane].offered);
  }
  for (int lane = 0; lane < WARP; lane++) {
    offers[lane] = warp[lane].offered;
    warp[lane].received = warp->waits_for == SHUFFLE ? warp[warp[lane].source % WARP].offered : all;
  }
}

static void run_thread(Thread* self, void** parameters, u32 program, u32 thread, u32 size);

static void run_warp(void** parameters, u32 program, u32 first, u32 size) {
  Thread* warp = threads + first;
  for (int meetings = 0; !error[0]; meetings++) {
    for (int lane = 0; lane < WARP; lane++) run_thread(warp + lane, parameters, program, first + lane, size);
    meet(warp);
    if (warp->waits_for == DONE || warp->waits_for == BARRIER) return;
    if (meetings == MAX_MEETINGS) FAIL("a program does not end");
  }
}

void launch(void** parameters, u32 programs, u32 size) {
  for (u32 program = 0; program < programs && !error[0]; program++) {
    programs_run++;
    // Nothing may depend on what was never written.
    memset(threads, 0xa5, size * sizeof(Thread));
    memset(shared, 0xa5, 4096);
    for (u32 i = 0; i < size; i++) threads[i].resume = 0;
    do {
      for (u32 first = 0; first < size; first += WARP) {
        run_warp(parameters, program, first, size);
        if (threads[first].resume != threads->resume) FAIL("warps wait at different barriers");
      }
    } while (threads->waits_for == BARRIER && !error[0]);
  }
}
