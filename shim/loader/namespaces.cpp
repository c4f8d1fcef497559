#include "shim/loader/namespaces.h"

#include <link.h>

#include <clocale>

#include "shim/loader/holes.h"
#include "shim/saved_errno.h"

namespace gpuguard {
namespace {

constexpr Lmid_t kUndecided = -1;

constinit std::atomic<Lmid_t> of_driver = kUndecided;
constinit std::atomic<Lmid_t> of_nvml = kUndecided;

Lmid_t choose(Api api, Lmid_t candidate) {
  auto& chosen = api == Api::nvml ? of_nvml : of_driver;
  Lmid_t earlier = chosen.load();
  return earlier == kUndecided && chosen.compare_exchange_strong(earlier, candidate) ? candidate : earlier;
}

}  // namespace

Lmid_t namespace_holding(const void* address) {
  Dl_info info;
  void* map = nullptr;
  Lmid_t home = LM_ID_BASE;
  if (dladdr1(address, &info, &map, RTLD_DL_LINKMAP) != 0) dlinfo(map, RTLD_DI_LMID, &home);
  return home;
}

Lmid_t counted_namespace(Api api) {
  const Lmid_t drivers = of_driver;
  return choose(api, drivers != kUndecided ? drivers : LM_ID_BASE);
}

bool is_counted(const Hook& hook, Lmid_t home) noexcept {
  const SavedErrno saved_errno;
  // In a thread that another namespace's libc started, ours has no ctype tables until this is called.
  if (home != LM_ID_BASE) uselocale(uselocale(nullptr));
  if (hook.role == Role::resolver || is_above_driver(hook.api)) return true;
  // Programs load a driver apart just to ask its version, and then use another.
  if (std::string_view(hook.symbol) == "cuDriverGetVersion") return home == LM_ID_BASE;
  if (choose(hook.api, home) == home) return true;
  report_hole(hook.api == Api::nvml ? Hole::second_nvml : Hole::second_driver);
  return false;
}

}  // namespace gpuguard
