#include "shim/system/spare_stack.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>

#include "policy/base/bytes.h"
#include "policy/base/saved_errno.h"
#include "shim/system/assembly.h"

// Not swapcontext, at which unwinding would stop. This keeps the old stack in the frame pointer.
extern "C" [[gnu::visibility("hidden")]] void gpuguard_call_on_stack(void* argument, void (*work)(void*),
                                                                     void* top);
// clang-format off
#if defined(__x86_64__)
GPUGUARD_ASM_FUNCTION(gpuguard_call_on_stack,
  "push %rbp\n .cfi_def_cfa_offset 16\n .cfi_offset %rbp, -16\n"
  "mov %rsp, %rbp\n .cfi_def_cfa_register %rbp\n"
  "mov %rdx, %rsp\n call *%rsi\n"
  "leave\n .cfi_def_cfa %rsp, 8\n"
  "ret\n");
#else
GPUGUARD_ASM_FUNCTION(gpuguard_call_on_stack,
  "stp x29, x30, [sp, -16]!\n .cfi_def_cfa_offset 16\n .cfi_offset 29, -16\n .cfi_offset 30, -8\n"
  "mov x29, sp\n .cfi_def_cfa_register 29\n"
  "mov sp, x2\n blr x1\n"
  "mov sp, x29\n .cfi_def_cfa_register sp\n"
  "ldp x29, x30, [sp], 16\n .cfi_def_cfa_offset 0\n .cfi_restore 29\n .cfi_restore 30\n"
  "ret\n");
#endif
// clang-format on

namespace gpuguard {
namespace {

constexpr Bytes kNeeded = 128 * kKiB;
constexpr Bytes kSpareSize = kMiB;
constexpr Bytes kGuardSize = 64 * kKiB;

[[gnu::tls_model("initial-exec")]] constinit thread_local std::uintptr_t stack_end = 0;

void learn_own_stack() {
  const SavedErrno saved_errno;
  roomy_stack_from = 0;
  // The main thread's grows as it is needed, and glibc would read /proc to bound it.
  pthread_attr_t attributes;
  if (syscall(SYS_gettid) == getpid() || pthread_getattr_np(pthread_self(), &attributes) != 0) return;
  void* end = nullptr;
  std::size_t size = 0;
  pthread_attr_getstack(&attributes, &end, &size);
  pthread_attr_destroy(&attributes);
  stack_end = reinterpret_cast<std::uintptr_t>(end);
  roomy_stack_from = stack_end + std::min<Bytes>(size, kNeeded);
}

constinit std::array<std::atomic<char*>, 8> idle_stacks{};

class SpareStack {
 public:
  SpareStack() {
    for (auto& idle : idle_stacks) {
      if ((memory_ = idle.exchange(nullptr)) != nullptr) return;
    }
    const SavedErrno saved_errno;
    void* fresh =
        mmap(nullptr, kSpareSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    if (fresh == MAP_FAILED) return;
    mprotect(fresh, kGuardSize, PROT_NONE);
    memory_ = static_cast<char*>(fresh);
  }
  SpareStack(const SpareStack&) = delete;
  SpareStack& operator=(const SpareStack&) = delete;
  ~SpareStack() {
    if (memory_ == nullptr) return;
    for (auto& idle : idle_stacks) {
      if (char* none = nullptr; idle.compare_exchange_strong(none, memory_)) return;
    }
    munmap(memory_, kSpareSize);
  }

  [[nodiscard]] char* top() const { return memory_ != nullptr ? memory_ + kSpareSize : nullptr; }

 private:
  char* memory_ = nullptr;
};

}  // namespace

void call_with_enough_stack(void (*work)(void*), void* argument) {
  if (roomy_stack_from == UINTPTR_MAX) learn_own_stack();
  // Below the thread's own stack lies a spare one or a coroutine's, whose size nobody can tell.
  const bool is_on_own_stack = reinterpret_cast<std::uintptr_t>(__builtin_frame_address(0)) >= stack_end;
  if (!is_on_own_stack || !may_lack_stack()) return work(argument);
  const SpareStack spare;
  spare.top() != nullptr ? gpuguard_call_on_stack(argument, work, spare.top()) : work(argument);
}

}  // namespace gpuguard
