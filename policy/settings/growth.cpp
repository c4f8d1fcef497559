#include "policy/settings/growth.h"

#include <array>

namespace gpuguard {

// No switch here may clash with a script. JAX raises an error if both of its fraction variables are set,
// and PyTorch's allocator string holds other options too.
std::span<const GrowthSwitch> growth_switches() {
  static constexpr std::array kSwitches{
      GrowthSwitch{"TensorFlow", "TF_FORCE_GPU_ALLOW_GROWTH", "true", nullptr},
      GrowthSwitch{"JAX", "XLA_PYTHON_CLIENT_PREALLOCATE", "false", "/jaxlib/"},
      GrowthSwitch{"Reactant.jl", "XLA_REACTANT_GPU_PREALLOCATE", "false", "/libReactantExtra"},
      // Its plugins read this with Python's int(), which refuses "false".
      GrowthSwitch{"PyTorch/XLA", "PJRT_ALLOCATOR_PREALLOCATE", "0", "/_XLAC"},
      // "async" takes 80% at start as the pools do, and "managed" is an error on a card that cannot page.
      GrowthSwitch{"cudf.pandas", "CUDF_PANDAS_RMM_MODE", "cuda", "/pylibcudf/"},
      GrowthSwitch{"Paddle", "FLAGS_allocator_strategy", "auto_growth", "/paddle/"},
  };
  return kSwitches;
}

}  // namespace gpuguard
