// Watches dlopen, dlmopen, dlclose and dlerror: for libraries that will not see our exports, and for the
// failures in which no CUDA call is ever made.
// dlopen is entered by a jump, because the caller's RUNPATH and $ORIGIN decide what it finds.
#include <exception>

#include "policy/base/saved_errno.h"
#include "shim/hooks/entries.h"
#include "shim/hooks/redirect.h"
#include "shim/session/session.h"
#include "shim/system/assembly.h"

namespace gpuguard {
namespace {

void quietly(auto note) {
  const SavedErrno saved_errno;
  try {
    note();
  } catch (const std::exception&) {  // Out of host memory: only an explanation is lost.
  }
}

void before_load(const char* name, int flags, const void* caller) {
  if ((flags & RTLD_DEEPBIND) != 0) {
    redirect_glibc();
    expect(Bypass::linking);
  }
  if (this_process.history.peek() != nullptr || is_nvidia_library(name))
    quietly([&] { history().note_load_request(name, caller); });
  expect_load();
}

int close_library(Onward onward, void* handle) {
  if (History* known = this_process.history.peek()) quietly([&] { known->judge_load_requests(); });
  return real_loader(onward).close(handle);
}

char* loader_error(Onward onward, const void* caller) {
  char* error = real_loader(onward).error();
  if (error == nullptr || (this_process.history.peek() == nullptr && !names_nvidia_library(error)))
    return error;
  quietly([&] {
    const auto fatal = history().note_loader_error(error, caller);
    if (!fatal) return;
    // The loader frees its text at its next call, which will be one of ours.
    error = (new std::string(error))->data();
    session().reporter.explainer.explain_failed_load(*fatal, true);
  });
  return error;
}

}  // namespace

extern "C" {

[[gnu::used]] auto gpuguard_route_dlopen(const char* name, int flags, void* /*unused*/, const void* caller,
                                         Onward onward) {
  before_load(name, flags, caller);
  return real_loader(onward).open;
}

[[gnu::used]] auto gpuguard_route_dlmopen(Lmid_t namespace_id, const char* name, int flags,
                                          const void* caller, Onward onward) {
  if (namespace_id == LM_ID_BASE) {
    before_load(name, flags, caller);
  } else {
    has_made_namespace = true;
  }
  return real_loader(onward).open_in;
}

[[gnu::visibility("default")]] int dlclose(void* handle) noexcept { return close_library(kNext, handle); }

int gpuguard_glibc_dlclose(void* handle) noexcept { return close_library(kGlibc, handle); }

[[gnu::visibility("default")]] char* dlerror() noexcept {
  return loader_error(kNext, __builtin_return_address(0));
}

char* gpuguard_glibc_dlerror() noexcept { return loader_error(kGlibc, __builtin_return_address(0)); }

}  // extern "C"
}  // namespace gpuguard

GPUGUARD_ROUTED_PAIR(dlopen);
GPUGUARD_ROUTED_PAIR(dlmopen);
