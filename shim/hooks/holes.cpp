#include "shim/hooks/holes.h"

#include <clocale>
#include <exception>
#include <string_view>

#include "policy/base/saved_errno.h"
#include "shim/cuda/counted_copy.h"
#include "shim/session/session.h"

namespace gpuguard {
namespace {

std::string_view message_for(Hole hole) {
  switch (hole) {
    case Hole::second_driver:
      return "the program uses a second copy of the driver through dlmopen, so the limit has a hole: only "
             "the first is counted; use the driver from one namespace";
    case Hole::second_nvml:
      return "the program uses a second copy of NVML through dlmopen, so the limit has a hole: that copy "
             "shows the whole card; use NVML from one namespace";
    case Hole::used_by_constructor:
      return "a library's constructor may have reached the driver before gpuguard could, so the limit has a "
             "hole: what it did there was not watched; start CUDA after the library has loaded, or open it "
             "with a plain dlopen";
    case Hole::not_writable:
      return "a library can reach the driver past gpuguard, and the system will not make the tables that "
             "lead there writable, so the limit has a hole; allow mprotect, or do without RTLD_DEEPBIND and "
             "dlmopen";
  }
  return {};
}

}  // namespace

void report_hole(Hole hole) noexcept {
  try {
    const std::string_view message = message_for(hole);
    if (session().chain.has_limit())
      session().reporter.log.say_once(LogLevel::warn, "hole", message, message);
  } catch (const std::exception&) {  // Out of host memory: only the warning is lost.
  }
}

bool is_counted(const Hook& hook, Lmid_t home) noexcept {
  const SavedErrno saved_errno;
  // In a thread that another namespace's libc started, ours has no ctype tables until this is called.
  if (home != LM_ID_BASE) uselocale(uselocale(nullptr));
  if (hook.role == Role::resolver || is_above_driver(hook.api)) return true;
  // Programs load a driver apart just to ask its version, and then use another.
  if (std::string_view(hook.symbol) == "cuDriverGetVersion") return home == LM_ID_BASE;
  if (choose_namespace(hook.api, home) == home) return true;
  report_hole(hook.api == Api::nvml ? Hole::second_nvml : Hole::second_driver);
  return false;
}

}  // namespace gpuguard
