#include <algorithm>
#include <bit>
#include <span>

#include "tools/simulator/driver/state.h"

namespace gpusim {
namespace {

Size channel_size(CUarray_format format) {
  if (format == CU_AD_FORMAT_UNSIGNED_INT8 || format == CU_AD_FORMAT_SIGNED_INT8) return 1;
  const bool is_short = format == CU_AD_FORMAT_UNSIGNED_INT16 || format == CU_AD_FORMAT_SIGNED_INT16 ||
                        format == CU_AD_FORMAT_HALF;
  return is_short ? 2 : 4;
}

Size layout_size(CUDA_ARRAY3D_DESCRIPTOR shape, unsigned levels) {
  require(shape.Width != 0 && std::max({shape.Width, shape.Height, shape.Depth}) <= 131072);
  const bool is_layered = (shape.Flags & CUDA_ARRAY3D_LAYERED) != 0;
  const bool is_flat = is_layered || shape.Depth == 0;
  const auto tile_height = [&](Size height) {
    return is_flat ? std::clamp<Size>(std::bit_ceil(height), 8, 128) : 8;
  };
  Size size = 0;
  for (unsigned level = 0; level < levels && level < 18; ++level) {
    const auto at_level = [&](Size extent) { return std::max<Size>(extent >> level, 1); };
    const Size row = round_up(at_level(shape.Width) * channel_size(shape.Format) * shape.NumChannels, 64);
    const Size height = at_level(shape.Height);
    const Size depth = is_flat ? 1 : at_level(shape.Depth);
    size += row * round_up(height, tile_height(height)) *
            round_up(depth, std::min<Size>(std::bit_ceil(depth), 16));
  }
  return is_layered ? round_up(size, 64 * tile_height(std::bit_floor(shape.Height * 3 / 2))) * shape.Depth
                    : size;
}

template <class Handle>
CUresult create(const char* symbol, Handle* handle, const auto* descriptor, unsigned levels = 1) {
  return call(symbol, [&] {
    require(handle != nullptr && descriptor != nullptr);
    unsafe_call();
    CUDA_ARRAY3D_DESCRIPTOR shape{descriptor->Width,  descriptor->Height,      0,
                                  descriptor->Format, descriptor->NumChannels, 0};
    if constexpr (requires { descriptor->Depth; }) {
      shape.Depth = descriptor->Depth;
      shape.Flags = descriptor->Flags;
    }
    const Size size = layout_size(shape, std::max(levels, 1U));
    const bool is_backed = (shape.Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING)) == 0;
    auto array = std::make_unique<Array>(
        Array{current_context(), size, is_backed ? allocate(Kind::array, size) : 0, {}});
    *handle = reinterpret_cast<Handle>(array.get());
    state().arrays[*handle] = std::move(array);
  });
}

Array& array_of(const void* handle) {
  const auto found = state().arrays.find(handle);
  require(found != state().arrays.end(), CUDA_ERROR_INVALID_HANDLE);
  return *found->second;
}

CUresult destroy(const char* symbol, const void* handle) {
  return call(symbol, [&] {
    if (array_of(handle).backing != 0) free_allocation(array_of(handle).backing);
    state().arrays.erase(handle);
  });
}

CUresult read_requirements(const char* symbol, CUDA_ARRAY_MEMORY_REQUIREMENTS* needs, const void* handle) {
  return call(symbol, [&] {
    require(array_of(handle).backing == 0);
    store(needs, CUDA_ARRAY_MEMORY_REQUIREMENTS{round_up(array_of(handle).size, 65536), 65536, {}});
  });
}

}  // namespace
}  // namespace gpusim

using namespace gpusim;

extern "C" {

CUresult cuArrayCreate(CUarray* array, const CUDA_ARRAY_DESCRIPTOR_v1* shape) {
  return create(__func__, array, shape);
}
CUresult cuArrayCreate_v2(CUarray* array, const CUDA_ARRAY_DESCRIPTOR* shape) {
  return create(__func__, array, shape);
}
CUresult cuArray3DCreate(CUarray* array, const CUDA_ARRAY3D_DESCRIPTOR_v1* shape) {
  return create(__func__, array, shape);
}
CUresult cuArray3DCreate_v2(CUarray* array, const CUDA_ARRAY3D_DESCRIPTOR* shape) {
  return create(__func__, array, shape);
}
CUresult cuMipmappedArrayCreate(CUmipmappedArray* array, const CUDA_ARRAY3D_DESCRIPTOR* shape,
                                unsigned levels) {
  return create(__func__, array, shape, levels);
}

CUresult cuArrayDestroy(CUarray array) { return destroy(__func__, array); }
CUresult cuMipmappedArrayDestroy(CUmipmappedArray array) { return destroy(__func__, array); }

CUresult cuArrayGetMemoryRequirements(CUDA_ARRAY_MEMORY_REQUIREMENTS* needs, CUarray array,
                                      CUdevice /*device*/) {
  return read_requirements(__func__, needs, array);
}
CUresult cuMipmappedArrayGetMemoryRequirements(CUDA_ARRAY_MEMORY_REQUIREMENTS* needs, CUmipmappedArray array,
                                               CUdevice /*device*/) {
  return read_requirements(__func__, needs, array);
}

CUresult cuMemMapArrayAsync(CUarrayMapInfo* changes, unsigned count, CUstream /*stream*/) {
  return call(__func__, [&] {
    for (const CUarrayMapInfo& change : std::span(changes, count)) {
      const auto memory = state().handles.find(change.memHandle.memHandle);
      const bool is_map = change.memOperationType == CU_MEM_OPERATION_TYPE_MAP;
      require(!is_map || memory != state().handles.end());
      array_of(change.resource.array).bound = is_map ? memory->second : nullptr;
    }
  });
}

}  // extern "C"
