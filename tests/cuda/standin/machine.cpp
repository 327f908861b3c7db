// Runs kernels with a fiber for each thread, and checks every access that they make.
//
// Kernels are compiled with -fsanitize=thread,bounds, which makes them call the hooks at the end of this file.
// Races are found from the history of each byte, so they are found whether or not they change the result.
#include "machine.h"

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstring>

std::map<const char*, Region*> allocations;
std::string fault;

namespace {

constexpr unsigned WARP = 32, MOST_THREADS = 1024;
constexpr size_t STACK_BYTES = 128 << 10;

enum class State { ready, at_block_barrier, at_warp_barrier, in_warp_step, done };

struct Fiber {
  jmp_buf start, resume;
  bool exists, has_started;
  State state;
  char offered[8];  // to a shuffle
};

Fiber fibers[MOST_THREADS];
jmp_buf scheduler;

struct {
  const Kernel* kernel;  // null outside a launch
  const char* parameters;
  size_t size;
  int device;
  unsigned block, thread;
} running;

uint32_t now = 1, launch_began, block_began, block_synced, warp_synced[MOST_THREADS / WARP];

char* map(size_t size) {
  return static_cast<char*>(mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

char* const stacks = map(MOST_THREADS * STACK_BYTES);

// Fibers. They are made once, and switch by `_longjmp`, which unlike `swapcontext` makes no system call.

[[noreturn]] void stop() {
  fibers[running.thread].state = State::done;
  _longjmp(scheduler, 1);
}

[[noreturn]] void fail(const char* what) {
  fault = std::string(what) + " in " + running.kernel->name + ", block " + std::to_string(running.block) + ", thread " +
          std::to_string(running.thread);
  stop();
}

void wait(State state) {
  fibers[running.thread].state = state;
  if (!_setjmp(fibers[running.thread].resume)) _longjmp(scheduler, 1);
}

void fiber_main() {
  _setjmp(fibers[running.thread].start);
  running.kernel->run(running.parameters, running.size);
  stop();
}

void run_until_it_waits(unsigned thread) {
  running.thread = thread;
  if (_setjmp(scheduler)) return;
  Fiber& fiber = fibers[thread];
  if (fiber.has_started) _longjmp(fiber.resume, 1);
  fiber.has_started = true;
  if (fiber.exists) _longjmp(fiber.start, 1);
  fiber.exists = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks + thread * STACK_BYTES, 0, STACK_BYTES};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

bool all_are(State state, unsigned first, unsigned count) {
  for (unsigned thread = first; thread < first + count; ++thread)
    if (fibers[thread].state != state) return false;
  return true;
}

// Until it gets to a barrier of the block, or to the end.
void run_warp(unsigned first) {
  while (true) {
    for (unsigned thread = first; thread < first + WARP && fault.empty(); ++thread) run_until_it_waits(thread);
    if (!fault.empty()) return;
    if (all_are(State::at_warp_barrier, first, WARP)) warp_synced[first / WARP] = ++now;
    else if (!all_are(State::in_warp_step, first, WARP)) return;
  }
}

void run_block(unsigned threads) {
  block_began = ++now;
  for (unsigned thread = 0; thread < threads; ++thread) fibers[thread].has_started = false;
  do {
    block_synced = ++now;
    for (unsigned first = 0; first < threads && fault.empty(); first += WARP) run_warp(first);
  } while (fault.empty() && all_are(State::at_block_barrier, 0, threads));
  if (fault.empty() && !all_are(State::done, 0, threads))
    fault = "a barrier or shuffle that only some threads reach in " + running.kernel->name;
}

// The checks.

bool is_ordered(Access earlier, bool is_shared) {
  if (earlier.time < block_began) return is_shared || earlier.time < launch_began;
  const bool in_this_warp = earlier.thread / WARP == running.thread / WARP;
  return earlier.thread == running.thread || earlier.time < block_synced ||
         (in_this_warp && earlier.time < warp_synced[running.thread / WARP]);
}

void check_memory(const char* address, size_t count, bool writes) {
  const bool is_shared = running.kernel->shared->holds(address, count);
  const Region* region = is_shared ? running.kernel->shared : allocation_at(address, count);
  if (!region) fail("an access out of bounds");
  if (!is_shared && region->device != running.device) fail("an access to another device");
  const Access access{now, running.thread};
  for (History *byte = &region->history(address), *end = byte + count; byte < end; ++byte) {
    if (!is_ordered(byte->write, is_shared)) fail("a data race");
    if (writes) {
      if (!is_ordered(byte->read, is_shared) || !is_ordered(byte->other_read, is_shared)) fail("a data race");
      byte->write = access;
    } else {
      if (byte->write.time < (is_shared ? block_began : 1)) fail("a read of unwritten memory");
      (is_ordered(byte->read, is_shared) ? byte->read : byte->other_read) = access;
    }
  }
}

inline void check(const void* pointer, size_t count, size_t alignment, bool writes) {
  const char* address = static_cast<const char*>(pointer);
  if (!running.kernel) return;
  if (reinterpret_cast<size_t>(address) % alignment) fail("a misaligned access");
  if (size_t(address - stacks) / STACK_BYTES != running.thread) check_memory(address, count, writes);
}

}  // namespace

Region::Region(char* borrowed, size_t size, int device)
    : begin(borrowed ? borrowed : map(size)),
      size(size),
      device(device),
      is_borrowed(borrowed),
      histories(reinterpret_cast<History*>(map(size * sizeof(History)))) {}

Region::~Region() {
  if (!is_borrowed) munmap(begin, size + 1);
  munmap(histories, size * sizeof(History) + 1);
}

Region* allocation_at(const char* address, size_t count) {
  auto after = allocations.upper_bound(address);
  return after != allocations.begin() && (--after)->second->holds(address, count) ? after->second : nullptr;
}

void note_host_write(Region& region, const char* address, size_t count) {
  for (size_t n = 0; n < count; ++n) region.history(address + n).write = {now, 0};
}

void launch(const Kernel& kernel, int device, unsigned blocks, unsigned threads, const char* parameters, size_t size) {
  launch_began = ++now;
  running = {&kernel, parameters, size, device, 0, 0};
  for (; running.block < blocks && fault.empty(); ++running.block) run_block(threads);
  running.kernel = nullptr;
}

// What kernels call.

struct Dim3 { unsigned x, y, z; };

extern "C" {

Dim3 standin_block_index() { return {running.block, 0, 0}; }
Dim3 standin_thread_index() { return {running.thread, 0, 0}; }
void standin_sync_block() { wait(State::at_block_barrier); }
void standin_sync_warp() { wait(State::at_warp_barrier); }
void standin_converge() { wait(State::in_warp_step); }

void standin_exchange(void* value, int size, int distance) {
  memcpy(fibers[running.thread].offered, value, size);
  standin_converge();
  memcpy(value, fibers[running.thread ^ distance % WARP].offered, size);
  standin_converge();
}

// It must follow plain writes as a read must. No other atomic access races with it.
void standin_atomic(const void* address, int size) { check(address, size, size, false); }

void standin_require(bool condition, const char* otherwise) {
  if (!condition) fail(otherwise);
}

#define HOOKS(size)                                                              \
  void __tsan_read##size(void* address) { check(address, size, size, false); } \
  void __tsan_write##size(void* address) { check(address, size, size, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* address, size_t size) { check(address, size, 1, false); }
void __tsan_write_range(void* address, size_t size) { check(address, size, 1, true); }
void __tsan_init() {}
void __ubsan_handle_out_of_bounds(void*, void*) { fail("an array index out of bounds"); }
void __ubsan_handle_add_overflow(void*, void*, void*) { fail("a signed overflow"); }
void __ubsan_handle_sub_overflow(void*, void*, void*) { fail("a signed overflow"); }
void __ubsan_handle_mul_overflow(void*, void*, void*) { fail("a signed overflow"); }
void __ubsan_handle_negate_overflow(void*, void*) { fail("a signed overflow"); }
void __ubsan_handle_divrem_overflow(void*, void*, void*) { fail("a signed overflow"); }

}  // extern "C"
