// The dlsym hook. For a name that is not ours it jumps to the next dlsym, which must see the real caller:
// RTLD_NEXT and RTLD_DEFAULT depend on who asks.
#include <dlfcn.h>

#include <exception>

#include "shim/loader/assembly.h"
#include "shim/loader/hook.h"
#include "shim/loader/libraries.h"
#include "shim/saved_errno.h"

namespace gpuguard {
namespace {

void* find_real(void* handle, const char* name, const void* caller) {
  void* found = next_dlsym()(handle, name);
  // Nsight Compute gives the program the library that exports a driver function, and that is us.
  if (is_our_handle(handle)) {
    found = next_definition(name);
    if (found == nullptr) found = any_definition(name);
  } else if (is_ours(found)) {
    // The search met our export, which must not make a missing library look present.
    found = handle == RTLD_DEFAULT ? definition_for(caller, name) : next_definition(name);
  } else {
    return found;
  }
  // A miss in libc sets dlerror. In old versions of glibc, a miss with RTLD_NEXT does not.
  return found != nullptr ? found : next_dlsym()(next_loader().open("libc.so.6", RTLD_LAZY), name);
}

void* look_up_for_caller(void* handle, const char* name) {
  const SavedErrno saved_errno;
  void* found = nullptr;
  try {
    found = find_real(handle, name, __builtin_return_address(0));
    const Hook* hook = found != nullptr ? hook_for_symbol(name) : nullptr;
    if (hook != nullptr) found = wrap(*hook, found);
  } catch (const std::exception&) {
    found = nullptr;
  }
  return found;
}

}  // namespace

extern "C" [[gnu::used]] Dlsym gpuguard_route_dlsym(void* handle, const char* name) {
  next_loader();  // Now, and not between this call and the dlerror that follows it.
  const bool may_be_ours =
      name != nullptr && ((name[0] == 'c' && name[1] == 'u') || (name[0] == 'n' && name[1] == 'v'));
  // Whoever asks for RTLD_NEXT is another link in the chain, and its calls pass through us once already.
  if (!may_be_ours || handle == RTLD_NEXT) return next_dlsym();
  return hook_for_symbol(name) != nullptr || is_our_handle(handle) ? look_up_for_caller : next_dlsym();
}

}  // namespace gpuguard

GPUGUARD_EXPORT_ROUTED(dlsym, gpuguard_route_dlsym);
