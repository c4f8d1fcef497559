// What differs among the glibc versions that gpuguard builds on, from 2.17.
#pragma once

#include <dlfcn.h>
#include <fcntl.h>

// The symbol version that every glibc has for dlsym.
#if defined(__aarch64__)
#define GPUGUARD_OLDEST_GLIBC "GLIBC_2.17"
#define GPUGUARD_SYS_MEMFD_CREATE 279
#else
#define GPUGUARD_OLDEST_GLIBC "GLIBC_2.2.5"
#define GPUGUARD_SYS_MEMFD_CREATE 319
#endif

#ifndef F_OFD_GETLK
#define F_OFD_GETLK 36
#define F_OFD_SETLK 37
#endif

namespace gpuguard {

// Past every interposer, our own included: dlvsym sees only glibc's.
inline auto glibc_dlsym() {
  return reinterpret_cast<decltype(&dlsym)>(dlvsym(RTLD_NEXT, "dlsym", GPUGUARD_OLDEST_GLIBC));
}

}  // namespace gpuguard
