// Watches dlopen, dlclose and dlerror, to see the failures in which no CUDA call is ever made.
// dlopen is entered by a jump, because the caller's RUNPATH and $ORIGIN decide what it finds.
#include <exception>

#include "shim/explain/loads.h"
#include "shim/loader/assembly.h"
#include "shim/loader/libraries.h"
#include "shim/saved_errno.h"

namespace gpuguard {
namespace {

void quietly(auto note) {
  const SavedErrno saved_errno;
  try {
    note();
  } catch (const std::exception&) {  // Out of host memory: only an explanation is lost.
  }
}

}  // namespace

extern "C" {

[[gnu::used]] auto gpuguard_route_dlopen(const char* name, int /*flags*/, const void* caller) {
  quietly([&] { note_load_request(name, caller); });
  return next_loader().open;
}

[[gnu::visibility("default")]] int dlclose(void* handle) noexcept {
  quietly(judge_load_requests);
  return next_loader().close(handle);
}

[[gnu::visibility("default")]] char* dlerror() noexcept {
  char* error = next_loader().error();
  if (error == nullptr) return error;
  const void* caller = __builtin_return_address(0);
  quietly([&] { error = note_loader_error(error, caller); });
  return error;
}

}  // extern "C"
}  // namespace gpuguard

GPUGUARD_EXPORT_ROUTED(dlopen, gpuguard_route_dlopen);
