// glibc does not export its lock, but dlsym holds it while it runs an indirect function's resolver.
// The lock of dl_iterate_phdr would not do: it lets a library be seen while another thread relocates it.
#include "shim/system/loader_lock.h"

#include <utility>

#include "shim/system/real_loader.h"

namespace gpuguard {
namespace {

[[gnu::tls_model("initial-exec")]] constinit thread_local std::pair<void (*)(void*), void*> pending{};

void do_nothing() {}

}  // namespace

extern "C" {

[[gnu::used]] void (*gpuguard_run_pending())() {
  if (const auto [work, data] = std::exchange(pending, {}); work != nullptr) work(data);
  return do_nothing;
}

[[gnu::visibility("default"), gnu::ifunc("gpuguard_run_pending")]] void gpuguard_loader_lock();

}  // extern "C"

void with_loader_lock(void (*work)(void*), void* data) {
  const Dlsym find = glibc_loader().find;
  // An allocator that dlsym calls may bring us here again.
  const auto outer = std::exchange(pending, {work, data});
  find(RTLD_DEFAULT, "gpuguard_loader_lock");
  pending = outer;
}

}  // namespace gpuguard
