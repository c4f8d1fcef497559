#include "shim/system/namespaces.h"

#include <link.h>

namespace gpuguard {

Lmid_t namespace_holding(const void* address) {
  Dl_info info;
  void* map = nullptr;
  Lmid_t home = LM_ID_BASE;
  if (dladdr1(address, &info, &map, RTLD_DL_LINKMAP) != 0) dlinfo(map, RTLD_DI_LMID, &home);
  return home;
}

}  // namespace gpuguard
