// Arrays and mipmapped arrays.
#pragma once

#include "shim/books/addresses.h"
#include "shim/books/array_size.h"
#include "shim/books/virtual_memory.h"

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

inline void destroy(CUarray array) { driver().cuArrayDestroy(array); }
inline void destroy(CUmipmappedArray array) { driver().cuMipmappedArrayDestroy(array); }

// Returns 0 for an array that is not charged.
inline CUdeviceptr take_array_address(const void* array) {
  const Locked locked(books().lock);
  const auto entry = books().array_addresses.find(array);
  if (entry == books().array_addresses.end()) return 0;
  const CUdeviceptr address = entry->second;
  books().array_addresses.erase(entry);
  return address;
}

CUresult create_array(auto real, auto* array, const auto* descriptor, auto... levels) {
  const auto take = [&] { return real(array, descriptor, levels...); };
  Context* context = array != nullptr && descriptor != nullptr ? current_context() : nullptr;
  const Bytes size = context != nullptr ? array_size(as_3d(*descriptor), levels...) : 0;
  if (size == 0) return take();
  const auto extent = [&] {
    const Extent imagined = books().imagined_addresses.next(size, context->card->blocks_of(Kind::array));
    books().array_addresses[*array] = imagined.address;
    return imagined;
  };
  return admit_blocks(*context, Kind::array, size, take, extent, [&] {
    take_array_address(*array);
    destroy(std::exchange(*array, nullptr));
  });
}

CUresult destroy_array(auto real, auto array) {
  const ReleaseUnderWay under_way;
  const CUdeviceptr address = take_array_address(array);
  auto bindings = take_bindings(array);
  Release release(address);
  const CUresult result = real(array);
  if (result == CUDA_SUCCESS) {
    release.finish();
    return result;
  }
  restore_bindings(bindings);
  const Locked locked(books().lock);
  if (address != 0) books().array_addresses[array] = address;
  return result;
}

}  // namespace gpuguard::hooks
