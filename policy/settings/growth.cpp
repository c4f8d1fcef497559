#include "policy/settings/growth.h"

#include <array>

namespace gpuguard {

// No switch here may clash with a script. JAX raises an error if both of its fraction variables are set,
// and PyTorch's allocator string holds other options too.
std::span<const GrowthSwitch> growth_switches() {
  static constexpr std::array kSwitches{
      GrowthSwitch{"TensorFlow", "TF_FORCE_GPU_ALLOW_GROWTH", "true", nullptr},
      GrowthSwitch{"JAX", "XLA_PYTHON_CLIENT_PREALLOCATE", "false", "/jaxlib/"},
  };
  return kSwitches;
}

}  // namespace gpuguard
