// The entry points that take the place of glibc's own in its symbol table.
#pragma once

#include <dlfcn.h>

extern "C" {
[[gnu::visibility("hidden")]] void gpuguard_glibc_dlopen();
[[gnu::visibility("hidden")]] void gpuguard_glibc_dlmopen();
[[gnu::visibility("hidden")]] void gpuguard_glibc_dlsym();
[[gnu::visibility("hidden")]] void gpuguard_glibc_dlvsym();
[[gnu::visibility("hidden")]] int gpuguard_glibc_dlclose(void* handle) noexcept;
[[gnu::visibility("hidden")]] char* gpuguard_glibc_dlerror() noexcept;
}

namespace gpuguard {

// glibc's DL_NNS
inline constexpr Lmid_t kNamespaces = 16;

// Each namespace has a glibc, with its own dlerror, so each has its own entry for dlsym.
void* dlsym_entry_in(Lmid_t namespace_id);

}  // namespace gpuguard
