// The dynamic loader's functions, past our own hooks. Finding them calls no other preload, whose dlsym might
// call us back, and allocates nothing of ours, so sanitizers can start.
#pragma once

#include <dlfcn.h>
#include <link.h>

#include <array>
#include <atomic>

namespace gpuguard {

using Dlsym = void* (*)(void* handle, const char* name);

struct RealLoader {
  void* (*open)(const char* name, int flags);
  void* (*open_in)(Lmid_t namespace_id, const char* name, int flags);
  Dlsym find;
  void* (*find_version)(void* handle, const char* name, const char* version);
  int (*close)(void* handle);
  char* (*error)();
};

// Where a hook passes its call on to.
enum Onward : int {
  kNext,   // The next preload or else glibc, for a call that came to our export
  kGlibc,  // glibc, for a call that asked for glibc's own function
};

using RealLoaders = std::array<RealLoader, 2>;

inline constinit std::atomic<const RealLoaders*> known_loaders = nullptr;

RealLoader find_loader(Onward onward);

// The first call clears dlerror, so the constructor makes it.
inline RealLoader real_loader(Onward onward) {
  const RealLoaders* known = known_loaders.load(std::memory_order_acquire);
  return known != nullptr ? (*known)[onward] : find_loader(onward);
}

inline RealLoader next_loader() { return real_loader(kNext); }
inline RealLoader glibc_loader() { return real_loader(kGlibc); }

// The library that holds glibc's dlsym.
const link_map* glibc_map();

// A preload ahead of us that has a dlsym of its own, or null.
const link_map* earlier_interposer();

}  // namespace gpuguard
