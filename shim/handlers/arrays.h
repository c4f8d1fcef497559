// Arrays and mipmapped arrays.
#pragma once

#include "shim/cuda/array_size.h"
#include "shim/handlers/linear.h"
#include "shim/session/session.h"

namespace gpuguard::hooks {

CUDA_ARRAY3D_DESCRIPTOR as_3d(const auto& descriptor) {
  CUDA_ARRAY3D_DESCRIPTOR shape{descriptor.Width,  descriptor.Height,      0,
                                descriptor.Format, descriptor.NumChannels, 0};
  if constexpr (requires { descriptor.Depth; }) {
    shape.Depth = descriptor.Depth;
    shape.Flags = descriptor.Flags;
  }
  return shape;
}

inline void destroy(const Driver& driver, CUarray array) { driver.cuArrayDestroy(array); }
inline void destroy(const Driver& driver, CUmipmappedArray array) { driver.cuMipmappedArrayDestroy(array); }

CUresult create_array(const Call& call, auto real, auto* array, const auto* descriptor, auto... levels) {
  Tracking& tracking = call.tracking;
  const auto take = [&] { return real(array, descriptor, levels...); };
  Context* context =
      array != nullptr && descriptor != nullptr ? find_or_adopt_current(tracking, call.events) : nullptr;
  const Bytes size = context != nullptr ? array_size(as_3d(*descriptor), levels...) : 0;
  if (size == 0) return take();
  const auto settle = [&](Reservation& reservation) {
    return tracking.allocations.settle(*context, ArrayHandle{*array}, size, reservation,
                                       Locked(tracking.lock), call.events);
  };
  const auto undo = [&] { destroy(call.driver(), std::exchange(*array, nullptr)); };
  return tracking.admission.admit(
      Request{*context->card, size, estimate_blocks(tracking, *context->card, Kind::array, size), take,
              settle, undo},
      call.events);
}

// An array has memory of its own, or bindings to virtual memory.
CUresult destroy_array(const Call& call, auto real, auto array) {
  Tracking& tracking = call.tracking;
  return tracking.free_or_restore(tracking.mappings, ArrayHandle{array}, call.events, [&] {
    return tracking.free_or_restore(tracking.allocations, ArrayHandle{array}, call.events,
                                    [&] { return real(array); });
  });
}

}  // namespace gpuguard::hooks
