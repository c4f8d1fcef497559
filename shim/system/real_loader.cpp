#include "shim/system/real_loader.h"

#include "shim/system/image.h"

namespace gpuguard {
namespace {

RealLoader loader_from(auto find) {
  RealLoader loader{};
  const auto set = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(find(name));
  };
  set(loader.open, "dlopen");
  set(loader.open_in, "dlmopen");
  set(loader.find, "dlsym");
  set(loader.find_version, "dlvsym");
  set(loader.close, "dlclose");
  set(loader.error, "dlerror");
  return loader;
}

}  // namespace

// We export every function that could find the others, so glibc's come from its symbol table.
RealLoader find_loader(Onward onward) {
  const Image glibc(glibc_map());
  const RealLoader last = loader_from([&](const char* name) { return glibc.definition(name); });
  const RealLoader next = loader_from([&](const char* name) {
    void* found = last.find(RTLD_NEXT, name);
    return found != nullptr ? found : glibc.definition(name);
  });
  // A thread that loses the race uses its own findings, and never waits.
  static constinit RealLoaders kept{};
  if (static constinit std::atomic<bool> is_taken = false; !is_taken.exchange(true)) {
    kept = {next, last};
    known_loaders = &kept;
  }
  return onward == kNext ? next : last;
}

// The libraries that a program starts with are never unloaded, so this part of the list needs no lock.
const link_map* glibc_map() {
  const link_map* map = _r_debug.r_map;
  while (!Image(map).is_glibc()) map = map->l_next;
  return map;
}

const link_map* earlier_interposer() {
  for (const link_map* map = _r_debug.r_map; map->l_ld != _DYNAMIC; map = map->l_next) {
    const Image image(map);
    if (image.symbol("dlsym") != nullptr) return image.is_glibc() ? nullptr : map;
  }
  return nullptr;
}

}  // namespace gpuguard
