#include "shim/books/array_size.h"

#include <bit>

#include "shim/books/streams.h"

namespace gpuguard {
namespace {

// From CUDA 11.6, a twin with deferred mapping takes no memory and tells what it would need.
std::optional<Bytes> ask_driver(const Card& card, CUDA_ARRAY3D_DESCRIPTOR shape,
                                std::optional<unsigned> levels) {
  int is_supported = 0;
  driver().cuDeviceGetAttribute(&is_supported, CU_DEVICE_ATTRIBUTE_DEFERRED_MAPPING_CUDA_ARRAY_SUPPORTED,
                                card.ordinal());
  if (is_supported == 0) return std::nullopt;
  const RelaxedCapture relaxed;
  shape.Flags |= CUDA_ARRAY3D_DEFERRED_MAPPING;
  CUDA_ARRAY_MEMORY_REQUIREMENTS needs{};
  if (CUmipmappedArray twin = nullptr;
      levels && driver().cuMipmappedArrayCreate(&twin, &shape, *levels) == CUDA_SUCCESS) {
    driver().cuMipmappedArrayGetMemoryRequirements(&needs, twin, card.ordinal());
    driver().cuMipmappedArrayDestroy(twin);
  }
  if (CUarray twin = nullptr; !levels && driver().cuArray3DCreate_v2(&twin, &shape) == CUDA_SUCCESS) {
    driver().cuArrayGetMemoryRequirements(&needs, twin, card.ordinal());
    driver().cuArrayDestroy(twin);
  }
  return needs.size != 0 ? std::optional<Bytes>(needs.size) : std::nullopt;
}

Bytes channel_size(CUarray_format format) {
  switch (format) {
    case CU_AD_FORMAT_UNSIGNED_INT8:
    case CU_AD_FORMAT_SIGNED_INT8:
    case CU_AD_FORMAT_NV12:
    case CU_AD_FORMAT_UNORM_INT8X1 ... CU_AD_FORMAT_UNORM_INT8X4:
    case CU_AD_FORMAT_SNORM_INT8X1 ... CU_AD_FORMAT_SNORM_INT8X4:
    case CU_AD_FORMAT_BC1_UNORM ... CU_AD_FORMAT_BC7_UNORM_SRGB:
      return 1;
    case CU_AD_FORMAT_UNSIGNED_INT32:
    case CU_AD_FORMAT_SIGNED_INT32:
    case CU_AD_FORMAT_FLOAT:
      return 4;
    default:
      return 2;
  }
}

// Up to a power of two while it is small, and to a multiple of `largest` after that.
Bytes padded(Bytes extent, Bytes largest) {
  return extent < largest ? std::bit_ceil(extent) : round_up(extent, largest);
}

// The card stores tiles of 64 bytes by 8 rows, stacked up to 16 high, or 16 deep in a volume.
Bytes tiled_size(const CUDA_ARRAY3D_DESCRIPTOR& shape, unsigned levels) {
  const bool has_layers = (shape.Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP)) != 0;
  const bool is_volume = shape.Depth != 0 && !has_layers;
  const Bytes element = channel_size(shape.Format) * shape.NumChannels;
  Bytes size = 0;
  for (unsigned level = 0; level < std::clamp(levels, 1U, 64U); ++level) {
    const auto halved = [level](Bytes extent) { return std::max<Bytes>(extent >> level, 1); };
    const Bytes rows = round_up(halved(shape.Height), 8);
    const Bytes planes = is_volume ? halved(shape.Depth) : 1;
    const Bytes lines = is_volume ? times(rows, padded(planes, 16)) : padded(rows, 128);
    size = plus(size, times(round_up(times(halved(shape.Width), element), 64), lines));
    if (halved(shape.Width) == 1 && halved(shape.Height) == 1 && planes == 1) break;
  }
  return times(size, has_layers ? std::max<Bytes>(shape.Depth, 1) : 1);
}

}  // namespace

Bytes array_size(const Card& card, const CUDA_ARRAY3D_DESCRIPTOR& shape, std::optional<unsigned> levels) {
  // These are backed by cuMemCreate memory, which is charged there.
  if ((shape.Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING)) != 0) return 0;
  const Bytes tiled = tiled_size(shape, levels.value_or(1));
  const bool is_plain =
      shape.Format <= CU_AD_FORMAT_FLOAT && !levels && (shape.Flags & ~CUDA_ARRAY3D_SURFACE_LDST) == 0;
  const auto asked = is_plain || !card.is_measured ? std::nullopt : ask_driver(card, shape, levels);
  // The driver rounds its answer up, though it packs small arrays tightly.
  return asked && *asked != round_up(tiled, 64 * kKiB) ? *asked : tiled;
}

}  // namespace gpuguard
